"""Reading PARD checkpoints: small language models that were tuned to predict past mask tokens."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, StrictInt

from dist_specdec.config.plan import Draft
from dist_specdec.drafters.method import DraftOptions, DraftSource, Method
from dist_specdec.drafters.model import config as draft_model
from dist_specdec.models.common.config import parse_config
from dist_specdec.models.reading import read_decoder

_SUGGESTED_CHAIN = 8  # a longer chain costs PARD rows, not passes


@dataclass(frozen=True)
class PardSettings:
    """What the PARD drafter needs besides its model."""

    mask_token: int


class _Options(DraftOptions):
    mask_token_id: StrictInt | None = None


class _Config(BaseModel):
    pard_token: StrictInt | None = None
    mask_token_id: StrictInt | None = None


def recognises(config: Mapping[str, Any], tensor_names: Collection[str]) -> bool:
    """A model that names a mask token. Draft heads may name one too, but they have an `fc`."""
    marked = config.get("pard_token") is not None or config.get("spd_type") is not None
    head = "dflash_config" in config or "fc.weight" in tensor_names
    return marked and draft_model.recognises(config, tensor_names) and not head


def read(source: DraftSource) -> Draft[PardSettings]:
    folder, target = source.folder, source.target
    options = source.parse_options(_Options)
    raw = folder.json("config.json")
    if raw.get("spd_type") not in (None, "pard"):
        raise folder.error(f"spd_type {raw['spd_type']!r} is not implemented")
    with folder.named_in_errors():
        config = parse_config(_Config, raw)
    candidates = options.mask_token_id, config.pard_token, config.mask_token_id
    if (mask := next((each for each in candidates if each is not None), None)) is None:
        raise folder.error(
            "PARD needs a mask token, and config.json has no pard_token or mask_token_id; "
            "set the draft option mask_token_id"
        )
    model = read_decoder(folder)
    if not 0 <= mask < model.shape.vocab:
        raise folder.error(f"mask token {mask} is outside its {model.shape.vocab} ids")
    return Draft(
        method="pard",
        checkpoint=model,
        settings=PardSettings(mask),
        quantize=options.quantizes,
        suggested_chain=_SUGGESTED_CHAIN,
        flat_cost=True,
        wiring=draft_model.wiring(model, target) | {"mask token": str(mask)},
    )


METHOD = Method(
    name="pard",
    read=read,
    drafter="dist_specdec.drafters.pard.drafter:Pard",
    recognises=recognises,
    stands_alone=True,
)
