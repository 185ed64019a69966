"""A separate small language model as the drafter."""

from collections.abc import Mapping
from typing import Any, Literal

from dist_specdec.checkpoint.folder import Folder
from dist_specdec.config.plan import Checkpoint, Draft
from dist_specdec.config.validation import Settings, validate
from dist_specdec.errors import ConfigError
from dist_specdec.models.reading import read_decoder


class DraftSettings(Settings):
    """`auto` keeps a bf16 drafter's matrices in 8 bits, where the kernels can."""

    quantize: Literal["auto", "none"] = "auto"


def recognises(config: Mapping[str, Any]) -> bool:
    return "speculators_model_type" not in config


def read(folder: Folder, target: Checkpoint, options: Mapping[str, Any]) -> Draft:
    settings = validate(DraftSettings, options, ConfigError, "draft option")
    model = read_decoder(folder)
    return Draft("model", model, settings, keeps_drafts=True, wiring=wiring(model, target))


def wiring(model: Checkpoint, target: Checkpoint) -> dict[str, str]:
    shape, vocab = model.shape, target.shape.vocab
    return {
        "dialect": f"transformers ({shape.architecture})",
        "vocabulary": f"{min(shape.vocab, vocab)} of {vocab} tokens, with the same ids",
        "embedding": "its own",
        "head": "its embedding" if shape.tied_head else "its own",
    }
