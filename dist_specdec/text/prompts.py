"""From a prompt to token ids."""

from collections.abc import Iterable

from dist_specdec.checkpoint.folder import Folder
from dist_specdec.config.plan import Plan
from dist_specdec.config.request import Params, Request
from dist_specdec.errors import RequestError
from dist_specdec.text.chat_template import ChatTemplate
from dist_specdec.text.framing import DecoderOnlyFraming, Framing
from dist_specdec.text.tokenizer import load_tokenizer
from dist_specdec.text.translation import EncoderDecoderFraming

# Top tokens in one request's `prompt_logprobs`. Each takes about 100 bytes in Python.
MOST_PROMPT_TOP_TOKENS = 1 << 20


class PromptEncoder:
    """Turns a request's text, messages or token ids into ids that the target can run.

    The driver encodes every request. The server and the commands do so too, to refuse one early.
    """

    def __init__(self, plan: Plan) -> None:
        shape = plan.target.shape
        folder = Folder(plan.tokenizer_location, random=plan.options.load_format == "random")
        loaded = load_tokenizer(folder)
        self.loaded = loaded
        self.tokenizer = loaded.tokenizer
        self.template = ChatTemplate(
            folder, loaded.named_tokens, fallback=plan.target.chat_template
        )
        self.framing: Framing
        if shape.encoder:
            self.framing = EncoderDecoderFraming(plan, self.tokenizer)
        else:
            self.framing = DecoderOnlyFraming(plan, loaded, self.template)
        self._vocab = shape.vocab

    def encode(self, request: Request) -> list[int]:
        """The prompt's token ids, which are the source if the target has an encoder."""
        ids = self.framing.encode(request)
        if not ids:
            raise RequestError("the prompt is empty")
        self.framing.check_length(ids, request.params)
        self._check_in_vocabulary("the prompt", ids)
        self._check_in_vocabulary("stop_token_ids", request.params.stop_token_ids)
        self._check_in_vocabulary("logit_bias", request.params.logit_bias)
        _check_size_of_scores(len(ids), request.params)
        return ids

    def _check_in_vocabulary(self, name: str, ids: Iterable[int]) -> None:
        if stray := [token for token in ids if not 0 <= token < self._vocab]:
            raise RequestError(f"{name} has id {stray[0]}; ids run from 0 to {self._vocab - 1}")


def _check_size_of_scores(prompt_len: int, params: Params) -> None:
    """Refuse a `prompt_logprobs` whose result would be too large to hold and to send."""
    if params.prompt_logprobs and prompt_len * params.prompt_logprobs > MOST_PROMPT_TOP_TOKENS:
        raise RequestError(
            f"{params.prompt_logprobs} top tokens for each of the prompt's {prompt_len} are more "
            f"than {MOST_PROMPT_TOP_TOKENS:,} in all; "
            f"ask for at most {MOST_PROMPT_TOP_TOKENS // prompt_len}, or shorten the prompt",
            param="prompt_logprobs",
        )
