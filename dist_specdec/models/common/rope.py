"""RoPE settings, reduced to a frequency per pair."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt

from dist_specdec.config.shapes import Rope
from dist_specdec.config.validation import validate
from dist_specdec.errors import CheckpointError
from dist_specdec.models.common.config import section
from dist_specdec.notices import warn_once


class _Settings(BaseModel):
    model_config = ConfigDict(extra="forbid")

    rope_type: str = "default"
    rope_theta: float = Field(gt=1)
    factor: PositiveFloat | None = None
    partial_rotary_factor: float = Field(1.0, gt=0, le=1)
    original_max_position_embeddings: PositiveInt
    low_freq_factor: PositiveFloat | None = None
    high_freq_factor: PositiveFloat | None = None
    attention_factor: PositiveFloat | None = None
    beta_fast: PositiveFloat = 32
    beta_slow: PositiveFloat = 1
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True
    finetuned: bool = False

    def required(self, key: str) -> float:
        if getattr(self, key) is None:
            raise CheckpointError(f"RoPE type {self.rope_type!r} needs {key}")
        return float(getattr(self, key))


def rope_parameters(raw: Mapping[str, Any], default_theta: float | None) -> dict[str, Any]:
    """A config's RoPE keys, gathered from their old and new places as transformers does.

    `rope_scaling` replaces the whole of `rope_parameters`, and top-level keys fill the gaps.
    """
    newer = section(raw, "rope_parameters")
    gathered = {
        "rope_theta": raw.get("rope_theta") or default_theta,
        "partial_rotary_factor": raw.get("partial_rotary_factor"),
        **(section(raw, "rope_scaling") or newer),
    }
    if original := raw.get("original_max_position_embeddings"):  # the one top-level key that wins
        gathered["original_max_position_embeddings"] = original
    if newer.get("rope_theta") not in (None, gathered["rope_theta"]):
        warn_once(
            "rope_scaling replaces rope_parameters, as in transformers, so rope_theta is "
            f"{gathered['rope_theta']} and not {newer['rope_theta']}. To keep it, move the keys "
            "of rope_scaling into rope_parameters"
        )
    return gathered


def stretched_positions(parameters: Mapping[str, Any], max_positions: int) -> int:
    """The length that this RoPE's scaling is made for, or 0 if it stretches nothing."""
    settings = _read_settings(parameters, max_positions)
    if settings.rope_type not in ("linear", "yarn"):  # `llama3` comes with its longest length
        return 0
    return int(settings.original_max_position_embeddings * settings.required("factor"))


def _read_settings(parameters: Mapping[str, Any], max_positions: int) -> _Settings:
    given = {key: value for key, value in parameters.items() if value is not None}
    given.setdefault("rope_type", given.pop("type", "default"))
    given.setdefault("original_max_position_embeddings", max_positions)
    if str(given["rope_type"]) not in _SCALINGS:
        raise CheckpointError(f"RoPE type {given['rope_type']!r} is not implemented")
    settings = validate(_Settings, given, CheckpointError, "RoPE key")
    if settings.rope_type == "yarn" and "factor" in parameters and settings.factor is None:
        settings.factor = max_positions / settings.original_max_position_embeddings
    return settings


def read_rope(parameters: Mapping[str, Any], head_dim: int, max_positions: int) -> Rope:
    """The RoPE that a config's `rope_parameters` describe, for heads of this size."""
    settings = _read_settings(parameters, max_positions)
    scaling = _SCALINGS[settings.rope_type]
    if head_dim % 2:
        raise CheckpointError(f"RoPE needs an even head_dim, not {head_dim}")
    if settings.partial_rotary_factor != 1 and scaling is not _proportional:
        raise CheckpointError("partial_rotary_factor is implemented for proportional RoPE only")
    frequencies, scale = scaling(
        settings.rope_theta ** -(np.arange(0, head_dim, 2) / head_dim), settings
    )
    return Rope(tuple(frequencies.tolist()), scale)


_Scaled = tuple[np.ndarray, float]


def _proportional(base: np.ndarray, settings: _Settings) -> _Scaled:
    """Gemma 4's: only the first pairs rotate, at the frequencies they have in a whole head."""
    rotating = np.arange(len(base)) < int(settings.partial_rotary_factor * len(base))
    return base * rotating / (settings.factor or 1), 1.0


def _llama3(base: np.ndarray, settings: _Settings) -> _Scaled:
    """Llama 3's: slow pairs are stretched, fast ones kept, and those between blended."""
    low, high = settings.required("low_freq_factor"), settings.required("high_freq_factor")
    turns = base * settings.original_max_position_embeddings / math.tau
    kept = np.interp(turns, [low, high], [0, 1])
    return base * (kept + (1 - kept) / settings.required("factor")), 1.0


def _yarn(base: np.ndarray, settings: _Settings) -> _Scaled:
    """YaRN: like Llama 3's but blended by pair number, and with a gain on queries and keys."""
    factor = settings.required("factor")

    def pair_that_makes(turns: float) -> float:
        wavelength = settings.original_max_position_embeddings / turns
        return len(base) * math.log(wavelength / math.tau, settings.rope_theta)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = pair_that_makes(settings.beta_fast), pair_that_makes(settings.beta_slow)
    if settings.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(base) - 1)
    stretched = np.clip((np.arange(len(base)) - first) / (last - first or 1e-3), 0, 1)
    scale = gain(1)
    if settings.mscale and settings.mscale_all_dim:
        scale = gain(settings.mscale) / gain(settings.mscale_all_dim)
    return base * (1 - stretched + stretched / factor), settings.attention_factor or scale


_SCALINGS: dict[str, Callable[[np.ndarray, _Settings], _Scaled]] = {
    "default": lambda base, _: (base, 1.0),
    # Dynamic scaling acts only past max_position_embeddings, where no sequence here goes.
    "dynamic": lambda base, _: (base, 1.0),
    "linear": lambda base, settings: (base / settings.required("factor"), 1.0),
    "llama3": _llama3,
    "proportional": _proportional,
    "yarn": _yarn,
}
