"""Finding the text stack in a checkpoint that may also have image and audio encoders."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from dist_specdec.models.common.config import parse_config

_MEDIA = re.compile(
    r"(model\.)?"
    r"(vision_tower|vision_embedder|embed_vision|multi_modal_projector|audio_tower|embed_audio)\."
)
# transformers has put the text stack under `language_model.model.` and `model.language_model.`.
_TEXT_STACK = re.compile(r"^(model\.)?(language_model\.(model\.)?)?")


class _Head(BaseModel):
    tie_word_embeddings: bool | None = True


def is_tied(raw: Mapping[str, Any]) -> bool:
    """Whether the embedding is the output head too. The outer config decides, not `text_config`."""
    return bool(parse_config(_Head, raw).tie_word_embeddings)


def rename(stored: str) -> str | None:
    """A tensor's name within the text stack, or None if it belongs to an encoder."""
    return None if _MEDIA.match(stored) else _TEXT_STACK.sub("", stored)
