"""POST /tokenize and /detokenize, in vLLM's shapes."""

from typing import Any, cast

from pydantic import StrictBool, field_validator

from dist_specdec.server.errors import invalid
from dist_specdec.server.model import ServedModel
from dist_specdec.server.other_fields import refuse_other_fields
from dist_specdec.server.parsing import decode_json, read_body, read_prompts, text_of
from dist_specdec.server.validation import ApiObject, InvalidField, Json

_ID_LIMIT = 1 << 32  # the tokenizer cannot even look up an id from here on


class TokenizeOptions(ApiObject):
    """What a body for /tokenize has beyond that of a chat or a completion."""

    return_token_strs: StrictBool = False


class DetokenizeBody(ApiObject):
    """The body of POST /detokenize."""

    model: str | None = None
    tokens: list[int]

    @field_validator("tokens", mode="plain")
    @classmethod
    def _parse_ids(cls, given: Any) -> list[int]:
        if not (isinstance(given, list) and all(type(token) is int for token in given)):
            raise InvalidField("must be a list of token ids")
        return given


def tokenize(data: bytearray, model: ServedModel) -> Json:
    """The ids that a chat or a completion with this body would run, however many they are."""
    fields = decode_json(data)
    options = read_body(TokenizeOptions, fields, model)
    fields.pop("return_token_strs", None)
    chat = "messages" in fields
    if not (chat or isinstance(fields.get("prompt"), str)):
        raise invalid("prompt", "must be a string, unless messages is given")
    _, (request,) = read_prompts(fields, chat, model, any_length=True)
    framing = model.encoder.framing
    ids = cast(list[int], request.prompt) if chat else framing.encode(request, any_length=True)
    names = None
    if options.return_token_strs:  # not by `map`, which would hold the GIL throughout
        names = [model.tokenizer.id_to_token(token) for token in ids]
    return {
        "count": len(ids),
        "max_model_len": model.max_seq_len,
        "tokens": ids,
        "token_strs": names,
    }


def detokenize(data: bytearray, model: ServedModel) -> Json:
    """The text of some token ids, special tokens included."""
    fields = decode_json(data)
    body = read_body(DetokenizeBody, fields, model)
    refuse_other_fields(fields, DetokenizeBody.model_fields)
    for token in set(body.tokens):
        if not 0 <= token < _ID_LIMIT or model.tokenizer.id_to_token(token) is None:
            raise invalid("tokens", f"has the id {token!s:.20}, which the tokenizer lacks")
    return {"prompt": text_of(body.tokens, model)}
