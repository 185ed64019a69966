"""Gemma 4's assistant checkpoints."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, PositiveInt

from dist_specdec.checkpoint.folder import Folder, match_tensors, naming
from dist_specdec.config.plan import FINAL, Checkpoint, Draft, StoredTensor
from dist_specdec.config.shapes import AttentionShape, ModelShape
from dist_specdec.config.validation import validate
from dist_specdec.drafters.common import draft_heads as heads
from dist_specdec.errors import CheckpointError, ConfigError
from dist_specdec.models.common.config import refuse_features
from dist_specdec.models.gemma4 import config as gemma4

_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"


class _Config(BaseModel):
    text_config: dict[str, Any]
    backbone_hidden_size: PositiveInt


def recognises(config: Mapping[str, Any]) -> bool:
    return config.get("model_type") == "gemma4_assistant"


def read(folder: Folder, target: Checkpoint, options: Mapping[str, Any]) -> Draft:
    settings = validate(heads.HeadSettings, options, ConfigError, "draft option")
    taps = heads.choose_taps(settings, [FINAL], target.shape)
    if len(taps) != 1:
        raise ConfigError(f"an assistant reads one tap, not {list(taps)}")
    raw = folder.json("config.json")
    with naming(folder):
        shape = _read_shape(raw, target.shape)
    tensors = _own_tensors(folder, shape, target.shape.hidden)
    scale = settings.embedding_scale or target.shape.hidden**0.5
    unnormed = {"the state before the final norm": {"taps": [len(target.shape.layers)]}}
    return Draft(
        method="assistant",
        checkpoint=Checkpoint(shape, tensors | {_EMBEDDING: target.tensors[_EMBEDDING]}),
        settings=settings,
        taps=taps,
        lookahead=1,
        wiring={
            "dialect": "transformers (gemma4_assistant)",
            "taps": heads.describe_taps(taps),
            "cache": f"that of target layers {[layer.borrows for layer in shape.layers]}",
            "vocabulary": f"{shape.vocab} of {shape.vocab} tokens, with the same ids",
            "embedding": f"the target's, times {scale:.4g}",
            "head": "its own",
        },
        rewirings=(unnormed if taps == (FINAL,) else {"the final state": {"taps": [FINAL]}})
        | heads.scale_rewirings(scale, target.shape),
    )


def _read_shape(raw: Mapping[str, Any], target: ModelShape) -> ModelShape:
    refuse_features(raw, "use_ordered_embeddings")
    config = validate(_Config, raw, CheckpointError, "config key")
    shape = gemma4.read_shape(config.text_config | {"num_kv_shared_layers": 0})
    if (config.text_config.get("num_kv_shared_layers") or len(shape.layers)) != len(shape.layers):
        raise CheckpointError("num_kv_shared_layers must cover every layer of an assistant")
    if target.architecture != "gemma4":
        raise CheckpointError(f"an assistant needs a gemma4 target, not {target.architecture}")
    if (config.backbone_hidden_size, shape.vocab) != (target.hidden, target.vocab):
        raise CheckpointError(
            "this assistant was made for another target: it expects hidden size "
            f"{config.backbone_hidden_size} and vocabulary {shape.vocab}, "
            f"and this target has {target.hidden} and {target.vocab}"
        )
    layers = tuple(replace(layer, borrows=_lender(layer, target)) for layer in shape.layers)
    # transformers never caps an assistant's logits, whatever its text config says.
    return replace(shape, layers=layers, tied_head=False, soft_cap=None)


def _lender(layer: AttentionShape, target: ModelShape) -> int:
    """The target's last layer of the same attention type."""

    def geometry(of: AttentionShape) -> str:
        window = f", a window of {of.window}" if of.window else ""
        return f"{of.heads} heads, {of.kv_heads} KV heads of {of.head_dim}{window}"

    alike = [i for i, own in enumerate(target.layers) if bool(own.window) == bool(layer.window)]
    theirs = geometry(target.layers[alike[-1]]) if alike else "no such layer"
    if geometry(layer) != theirs:
        kind = "sliding" if layer.window else "full"
        raise CheckpointError(
            f"this assistant was made for another target: its {kind} "
            f"layers have {geometry(layer)}, and this target has {theirs}"
        )
    return alike[-1]


def _own_tensors(folder: Folder, shape: ModelShape, backbone: int) -> dict[str, StoredTensor]:
    """What it stores as an embedding only ever serves as its head."""
    stored = folder.tensors()

    def rename(name: str) -> str | None:
        if (own := gemma4.rename(name)) != _EMBEDDING:
            return own
        return None if _HEAD in stored else _HEAD

    expected = gemma4.tensors(shape) | {
        "pre_projection.weight": (shape.hidden, 2 * backbone),
        "post_projection.weight": (backbone, shape.hidden),
    }
    del expected[_EMBEDDING]
    return match_tensors(folder, stored, expected, rename)
