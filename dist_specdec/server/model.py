"""What the server needs to know of the engine's model: its name, limits, tokens and template."""

import time
from functools import lru_cache

from dist_specdec.config.plan import Plan
from dist_specdec.server.errors import ApiError
from dist_specdec.server.tool_formats.registry import find_tool_format
from dist_specdec.text.prompts import PromptEncoder
from dist_specdec.text.stream import special_ids
from dist_specdec.text.thoughts import THOUGHT_SYNTAXES
from dist_specdec.text.token_bytes import TokenBytes
from dist_specdec.text.tokenizer import has_added_tokens

_CACHED_TOKENS = 1 << 16  # logprobs ask for the same tokens' bytes again and again


class ServedModel:
    """The one model that this server offers. Made once the engine is ready; requests share it."""

    def __init__(self, plan: Plan, name: str | None) -> None:
        self.name = name or plan.options.target
        self.created = int(time.time())
        self.max_seq_len = plan.max_seq_len
        options = plan.options
        self.capacity = options.replicas * (options.max_batch + options.max_queue)  # open choices
        self.encoder = PromptEncoder(plan)
        self.tokenizer = self.encoder.tokenizer
        self.special_ids = special_ids(self.tokenizer)
        self.token_bytes = lru_cache(maxsize=_CACHED_TOKENS)(TokenBytes(self.tokenizer))
        self.tool_format = find_tool_format(self.encoder)
        self.thought_delimiters: tuple[str, ...] = ()
        for syntax in THOUGHT_SYNTAXES:
            if has_added_tokens(self.tokenizer, syntax.delimiters):
                self.thought_delimiters = syntax.delimiters
                break
        self._continues_prompt = not plan.target.shape.encoder

    def check_name(self, name: str) -> None:
        """Answer 404 to a request for any other model."""
        if name != self.name:
            message = f"the model {name!r:.200} does not exist; this server has {self.name!r}"
            raise ApiError(404, message, code="model_not_found", param="model")

    def lost_space(self, prompt: list[int], token: int) -> bool:
        """Whether output that starts with `token` lacks the space that parts it from `prompt`.

        SentencePiece's decoders, such as Llama 2's, drop the first space of any text.
        """
        decode = self.tokenizer.decode
        end = prompt[-1:]
        return (
            self._continues_prompt and decode([*end, token]) == f"{decode(end)} {decode([token])}"
        )
