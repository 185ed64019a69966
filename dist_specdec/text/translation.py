"""An encoder-decoder's two inputs: the source, and the tokens that its decoder starts with."""

import difflib
import re
from collections.abc import Callable

from tokenizers import Tokenizer
from tokenizers.pre_tokenizers import Metaspace, Sequence, WhitespaceSplit

from dist_specdec.config.request import Params, Request
from dist_specdec.config.shapes import ModelShape
from dist_specdec.errors import RequestError

_CODE = re.compile(r"([a-z]{3}_[A-Z][a-z]{3})|__([a-z]{2,3})__")  # NLLB's, or M2M-100's


class Sources:
    def __init__(self, tokenizer: Tokenizer, shape: ModelShape) -> None:
        self._shape = shape
        # Flan's file would make a token of a space at the end or before a sentinel. Neither
        # SentencePiece nor transformers does.
        if shape.architecture == "t5" and isinstance(tokenizer.pre_tokenizer, Metaspace):
            tokenizer.pre_tokenizer = Sequence([WhitespaceSplit(), tokenizer.pre_tokenizer])
        added = tokenizer.get_added_tokens_decoder() if shape.encoder else {}
        self._codes: dict[str, int] = {
            match[1] or match[2]: number
            for number, token in added.items()
            if (match := _CODE.fullmatch(token.content)) and number < shape.vocab
        }

    def check(self, params: Params) -> None:
        """Refuse the parameters that this target cannot honour."""
        self._language("source_lang", params.source_lang, required=False)
        self.start(params)
        if self._shape.encoder and params.json_schema is not None:
            raise RequestError("json_schema is not implemented for encoder-decoder targets")

    def start(self, params: Params) -> list[int]:
        """Empty unless the target has an encoder."""
        language = self._language("target_lang", params.target_lang)
        return [self._shape.encoder.start, *language] if self._shape.encoder else []

    def encode(self, request: Request, tokenize: Callable[[str], list[int]]) -> list[int]:
        """Token ids are the whole source as they stand; text gets its language and its end."""
        assert self._shape.encoder
        prompt = request.prompt
        if not isinstance(prompt, str):
            turns = [each for each in prompt if isinstance(each, dict)]
            if not turns:
                return [token for token in prompt if isinstance(token, int)]
            if [turn["role"] for turn in turns] != ["user"]:
                raise RequestError("an encoder-decoder target takes one user message, not a chat")
            prompt = str(turns[0]["content"])
        language = self._language("source_lang", request.params.source_lang)
        ids = tokenize(prompt)
        return ids and [*language, *ids, self._shape.encoder.end]

    def _language(self, name: str, code: str | None, required: bool = True) -> list[int]:
        if code is None:
            if self._codes and required:
                flag, example = name.replace("_", "-"), min(self._codes)
                raise RequestError(f"this target needs {name} (--{flag}), a code like {example!r}")
            return []
        if not self._codes:
            raise RequestError(
                f"{name} cannot be used: this {self._shape.architecture} target has no language "
                "codes; name the languages in the prompt"
            )
        if code not in self._codes:
            spelt = {known.lower(): known for known in sorted(self._codes)}
            nearest = [known for known in spelt if known.startswith(code.lower()[:3])]
            nearest = difflib.get_close_matches(code.lower(), nearest or spelt, n=3, cutoff=0)
            names = ", ".join(spelt[known] for known in nearest)
            raise RequestError(f"unknown {name} {code!r}; the nearest codes are {names}")
        return [self._codes[code]]
