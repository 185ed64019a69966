"""PARD: a small language model that was tuned to predict past mask tokens."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, StrictInt

from dist_specdec.checkpoint.folder import TENSOR_NAMES, Folder, naming
from dist_specdec.config.plan import Checkpoint, Draft
from dist_specdec.config.validation import validate
from dist_specdec.drafters.model import config as draft_model
from dist_specdec.errors import CheckpointError, ConfigError
from dist_specdec.models.reading import read_decoder

_SUGGESTED_CHAIN = 8  # a longer chain costs PARD rows, not passes


class PardSettings(draft_model.DraftSettings):
    mask_token_id: StrictInt | None = None


class _Config(BaseModel):
    pard_token: StrictInt | None = None
    mask_token_id: StrictInt | None = None


def recognises(config: Mapping[str, Any]) -> bool:
    """Heads that draft in parallel may name a `pard_token` too, but they have an `fc`."""
    marked = config.get("pard_token") is not None or config.get("spd_type") is not None
    head = "dflash_config" in config or "fc.weight" in config.get(TENSOR_NAMES, ())
    return marked and draft_model.recognises(config) and not head


def read(folder: Folder, target: Checkpoint, options: Mapping[str, Any]) -> Draft:
    settings = validate(PardSettings, options, ConfigError, "draft option")
    raw = folder.json("config.json")
    if raw.get("spd_type") not in (None, "pard"):
        raise folder.error(f"spd_type {raw['spd_type']!r} is not implemented")
    with naming(folder):
        config = validate(_Config, raw, CheckpointError, "config key")
    candidates = settings.mask_token_id, config.pard_token, config.mask_token_id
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
        settings=settings.model_copy(update={"mask_token_id": mask}),
        suggested_chain=_SUGGESTED_CHAIN,
        flat_cost=True,
        wiring=draft_model.wiring(model, target) | {"mask token": str(mask)},
    )
