"""Reading a separate small language model as a drafter."""

from collections.abc import Collection, Mapping
from typing import Any

from dist_specdec.config.plan import Checkpoint, Draft
from dist_specdec.drafters.method import DraftOptions, DraftSource, Method
from dist_specdec.models.reading import read_decoder


def recognises(config: Mapping[str, Any], tensor_names: Collection[str]) -> bool:
    return "speculators_model_type" not in config


def read(source: DraftSource) -> Draft[None]:
    options = source.parse_options(DraftOptions)
    model = read_decoder(source.folder)
    return Draft(
        method="model",
        checkpoint=model,
        settings=None,
        quantize=options.quantizes,
        keeps_drafts=True,
        wiring=wiring(model, source.target),
    )


def wiring(model: Checkpoint, target: Checkpoint) -> dict[str, str]:
    """How a stand-alone draft model was read, in words."""
    shape, vocab = model.shape, target.shape.vocab
    return {
        "dialect": f"transformers ({shape.architecture})",
        "vocabulary": f"{min(shape.vocab, vocab)} of {vocab} tokens, with the same ids",
        "embedding": "its own",
        "head": "its embedding" if shape.tied_head else "its own",
    }


METHOD = Method(
    name="model",
    read=read,
    drafter="dist_specdec.drafters.model.drafter:ModelDrafter",
    recognises=recognises,
    stands_alone=True,
    drafts_for_encoder_decoders=True,
)
