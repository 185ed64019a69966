"""EAGLE-3 heads in the speculators dialect."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pydantic import BaseModel, PositiveInt
from safetensors import safe_open

from dist_specdec.checkpoint import llama
from dist_specdec.checkpoint.config import layer_tensors, refuse_features, section
from dist_specdec.checkpoint.decoder import FAMILIES
from dist_specdec.checkpoint.draft_model import DraftSettings
from dist_specdec.checkpoint.files import Folder, Shapes, match_tensors, naming
from dist_specdec.errors import CheckpointError, ConfigError
from dist_specdec.spec.options import MAX_CHAIN
from dist_specdec.spec.plan import Checkpoint, Draft, StoredTensor
from dist_specdec.spec.shapes import ModelShape
from dist_specdec.spec.validation import validate

log = logging.getLogger(__name__)

_UNIMPLEMENTED = (
    "norm_before_fc",
    "fc_norm",
    "norm_output",
    "return_hidden_post_norm",
    "eh_proj_before_attn",
)


@dataclass(frozen=True)
class Eagle3Settings:
    quantize: str
    norm_before_residual: bool
    target_ids: tuple[int, ...]  # of the head's output rows


class _Proposal(BaseModel):
    speculative_tokens: PositiveInt = 3


class _Verifier(BaseModel):
    name_or_path: str | None = None
    architectures: list[str] | None = None


class _Speculators(BaseModel):
    proposal_methods: list[_Proposal] = []
    verifier: _Verifier = _Verifier()


class _Config(BaseModel):
    transformer_layer_config: dict[str, Any]
    speculators_config: _Speculators = _Speculators()
    draft_vocab_size: PositiveInt | None = None
    target_hidden_size: PositiveInt | None = None
    norm_before_residual: bool = False
    eagle_aux_hidden_state_layer_ids: list[int] | None = None
    use_aux_hidden_state: bool = True


def recognises(config: Mapping[str, Any]) -> bool:
    return config.get("speculators_model_type") == "eagle3"


def read(folder: Folder, target: Checkpoint, options: Mapping[str, Any]) -> Draft:
    settings = validate(DraftSettings, options, ConfigError, "draft option")
    raw = folder.json("config.json")
    with naming(folder):
        config, shape, taps = read_config(raw, target.shape)
    log.info("EAGLE-3 reads the inputs of target layers %s", list(taps))
    rows = config.draft_vocab_size or shape.vocab
    stored = folder.tensors()
    if rows != shape.vocab and "d2t" not in stored and not folder.random:
        raise folder.error(f"its vocabulary has {rows} of {shape.vocab} tokens, but no d2t map")

    borrowable = {"embed_tokens.weight": target.tensors["embed_tokens.weight"]}
    if rows == shape.vocab:
        tied = borrowable["embed_tokens.weight"]
        borrowable["lm_head.weight"] = target.tensors.get("lm_head.weight", tied)
    expected = tensors(shape, len(taps), rows) | ({"d2t": (rows,)} if "d2t" in stored else {})
    found = match_tensors(
        folder,
        borrowable | stored,
        expected,
        rename=lambda name: None if name == "t2d" else name,
        integers=("d2t",),
    )
    target_ids = _target_ids(folder, found.pop("d2t", None), rows, shape.vocab)
    proposal = next(iter(config.speculators_config.proposal_methods), _Proposal())
    return Draft(
        method="eagle3",
        checkpoint=Checkpoint(shape, found),
        settings=Eagle3Settings(settings.quantize, config.norm_before_residual, target_ids),
        suggested_chain=min(proposal.speculative_tokens, MAX_CHAIN),
        taps=taps,
        lookahead=1,
    )


def read_config(
    raw: Mapping[str, Any], target: ModelShape
) -> tuple[_Config, ModelShape, tuple[int, ...]]:
    """Return the config, the head's shape and its taps, having checked that they fit `target`."""
    nested = section(raw, "eagle_config")
    merged = {**nested, **{key: value for key, value in raw.items() if value is not None}}
    refuse_features(merged, *_UNIMPLEMENTED)
    config = validate(_Config, merged, CheckpointError, "config key")
    if not config.use_aux_hidden_state:
        raise CheckpointError("config key use_aux_hidden_state = False is not implemented")
    if (kind := config.transformer_layer_config.get("model_type", "llama")) != "llama":
        raise CheckpointError(f"a head with {kind!r} layers is not implemented")
    shape = llama.read_layers(config.transformer_layer_config)
    shape = replace(shape, tied_head=False)  # a flag copied from the target; `lm_head` decides
    if len(shape.layers) != 1:
        raise CheckpointError(f"a head with {len(shape.layers)} layers is not implemented")

    depth = len(target.layers)
    taps = tuple(sorted(config.eagle_aux_hidden_state_layer_ids or (2, depth // 2, depth - 3)))
    verifier = config.speculators_config.verifier
    another = f"this head was made for another target ({verifier.name_or_path or 'unnamed'})"
    reads = config.target_hidden_size or shape.hidden
    if (reads, shape.vocab) != (target.hidden, target.vocab):
        raise CheckpointError(
            f"{another}: it expects hidden size {reads} and vocabulary {shape.vocab}, "
            f"and this target has {target.hidden} and {target.vocab}"
        )
    for name in verifier.architectures or ():
        if not any(
            name.lower().startswith(key)
            for key, family in FAMILIES.items()
            if family is FAMILIES[target.architecture]
        ):
            raise CheckpointError(f"{another}: a {name}, and this target is {target.architecture}")
    if taps[0] < 0 or taps[-1] > depth:
        raise CheckpointError(f"{another}: it taps {list(taps)}, and this one has {depth} layers")
    if reads != shape.hidden:
        raise CheckpointError("a head of another width than its target is not implemented")
    return config, shape, taps


def tensors(shape: ModelShape, taps: int, head_rows: int) -> Shapes:
    return layer_tensors(shape, 0, (*llama.NORMS, "hidden_norm"), inputs=2) | {
        "embed_tokens.weight": (shape.vocab, shape.hidden),
        "fc.weight": (shape.hidden, taps * shape.hidden),
        "norm.weight": (shape.hidden,),
        "lm_head.weight": (head_rows, shape.hidden),
    }


def _target_ids(folder: Folder, d2t: StoredTensor | None, rows: int, vocab: int) -> tuple[int, ...]:
    """Without a map, as with random weights, the head has the target's first tokens."""
    ids = np.arange(rows)
    if d2t is not None:
        with safe_open(d2t.file, framework="numpy") as opened:
            ids += opened.get_tensor(d2t.name)  # d2t holds offsets, not ids
    if ids.min() < 0 or ids.max() >= vocab:
        raise folder.error(f"d2t maps draft tokens outside the target's {vocab} ids")
    return tuple(ids.tolist())
