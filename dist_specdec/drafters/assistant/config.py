"""Reading Gemma 4's assistant checkpoints."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from pydantic import BaseModel, PositiveInt

from dist_specdec.checkpoint.folder import Folder
from dist_specdec.checkpoint.matching import match_tensors
from dist_specdec.checkpoint.tensor_file import TensorFile
from dist_specdec.config.plan import FINAL, Checkpoint, Draft
from dist_specdec.config.shapes import ModelShape
from dist_specdec.config.tensors import (
    EMBEDDING,
    OUTPUT_HEAD,
    Manifest,
    StoredTensor,
    replicated,
    vector,
)
from dist_specdec.drafters.assistant.heads import ANOTHER_TARGET, borrowed_layer, divided_like
from dist_specdec.drafters.common import draft_heads
from dist_specdec.drafters.common.resizing import check_sizes
from dist_specdec.drafters.method import DraftSource, Method
from dist_specdec.errors import CheckpointError, ConfigError
from dist_specdec.models.common import multimodal
from dist_specdec.models.common.config import parse_config
from dist_specdec.models.common.manifests import embedding
from dist_specdec.models.gemma4 import config as gemma4

# The second is the 12B's. They differ only in the defaults of their text configs.
_MODEL_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")
CENTROIDS = "masked_embedding.centroids"
TOKEN_ORDERING = "masked_embedding.token_ordering"


@dataclass(frozen=True)
class AssistantSettings:
    """What the assistant drafter needs besides its weights."""

    embedding_scale: float | None  # None for Gemma's own
    chosen_clusters: int | None = None  # of a centroid head, how many a row reads


class _Config(BaseModel):
    text_config: dict[str, Any]
    backbone_hidden_size: PositiveInt


class _Centroids(BaseModel):
    """The keys of a centroid head, which the assistants of E2B and E4B have."""

    num_centroids: PositiveInt = 2048
    centroid_intermediate_top_k: PositiveInt = 32


def recognises(config: Mapping[str, Any], tensor_names: Collection[str]) -> bool:
    return config.get("model_type") in _MODEL_TYPES


def read(source: DraftSource) -> Draft[AssistantSettings]:
    folder, target = source.folder, source.target
    options = source.parse_options(draft_heads.HeadOptions)
    taps = draft_heads.choose_taps(options, [FINAL], target.shape)
    if len(taps) != 1:
        raise ConfigError(f"an assistant reads one tap, not {list(taps)}")
    raw = folder.json("config.json")
    with folder.named_in_errors():
        shape = _read_shape(raw, target.shape)
        centroids = _read_centroids(raw, shape.vocab)
    checkpoint = _read_checkpoint(folder, shape, target, centroids)
    attending = source.options.tp // source.options.attention_dp
    checkpoint = divided_like(target.shape, checkpoint, attending)
    chosen, head = None, "its own"
    if centroids:
        chosen = centroids.centroid_intermediate_top_k
        head += f", for the tokens of the best {chosen} of {centroids.num_centroids} clusters"
    vocab = target.shape.vocab
    scale = options.embedding_scale or target.shape.hidden**0.5
    unnormed = {"the state before the final norm": {"taps": [len(target.shape.layers)]}}
    return Draft(
        method="assistant",
        checkpoint=checkpoint,
        settings=AssistantSettings(options.embedding_scale, chosen),
        quantize=options.quantizes,
        taps=taps,
        lookahead=1,
        newest_tap_only=True,
        wiring={
            "dialect": f"transformers ({raw['model_type']})",
            "taps": draft_heads.describe_taps(taps),
            "cache": f"that of target layers {[layer.borrows for layer in shape.layers]}",
            "vocabulary": f"{min(shape.vocab, vocab)} of {vocab} tokens, with the same ids",
            "embedding": f"the target's, times {scale:.4g}",
            "head": head,
        },
        rewirings=(unnormed if taps == (FINAL,) else {"the final state": {"taps": [FINAL]}})
        | draft_heads.scale_rewirings(scale, target.shape),
    )


def _read_shape(raw: Mapping[str, Any], target: ModelShape) -> ModelShape:
    config = parse_config(_Config, raw)
    shape = gemma4.read_plain_layers(config.text_config | {"num_kv_shared_layers": 0})
    if (config.text_config.get("num_kv_shared_layers") or len(shape.layers)) != len(shape.layers):
        raise CheckpointError("num_kv_shared_layers must cover every layer of an assistant")
    if target.architecture != "gemma4":
        raise CheckpointError(f"an assistant needs a gemma4 target, not {target.architecture}")
    check_sizes(target, config.backbone_hidden_size, shape.vocab, ANOTHER_TARGET)
    layers = tuple(replace(layer, borrows=borrowed_layer(layer, target)) for layer in shape.layers)
    # transformers never caps an assistant's logits, whatever its text config says.
    return replace(shape, layers=layers, tied_head=False, soft_cap=None)


def _read_centroids(raw: Mapping[str, Any], vocab: int) -> _Centroids | None:
    if not raw.get("use_ordered_embeddings"):
        return None
    centroids = parse_config(_Centroids, raw)
    count, chosen = centroids.num_centroids, centroids.centroid_intermediate_top_k
    if vocab % count:
        raise CheckpointError(f"num_centroids is {count}, which does not divide {vocab} tokens")
    if chosen > count:
        raise CheckpointError(
            f"centroid_intermediate_top_k is {chosen}, but num_centroids is {count}"
        )
    return centroids


def _read_checkpoint(
    folder: Folder, shape: ModelShape, target: Checkpoint, centroids: _Centroids | None
) -> Checkpoint:
    """Its tensors, with the target's embedding. What it stores as one only serves as its head."""
    stored, backbone = folder.tensors(), target.shape.hidden

    def rename(name: str) -> str | None:
        if (renamed := multimodal.rename(name)) != EMBEDDING:
            return renamed
        return None if OUTPUT_HEAD in stored else OUTPUT_HEAD

    # The projections are small, and splitting each would cost a collective.
    manifest = gemma4.FAMILY.manifest(shape) | {
        "pre_projection.weight": replicated(shape.hidden, 2 * backbone),
        "post_projection.weight": replicated(backbone, shape.hidden),
    }
    del manifest[EMBEDDING]
    if centroids:
        manifest |= _centroid_tensors(manifest, centroids)
    tensors = match_tensors(folder, stored, manifest, rename, integers=(TOKEN_ORDERING,))
    if centroids:
        _check_ordering(folder, tensors[TOKEN_ORDERING])
    tensors[EMBEDDING] = target.tensors[EMBEDDING]
    vocab = target.shape.vocab  # if a fine-tune resized it, only the output head has the old one
    manifest[EMBEDDING] = embedding(vocab, backbone)
    return Checkpoint(replace(shape, vocab=vocab), tensors, manifest)


def _centroid_tensors(manifest: Manifest, centroids: _Centroids) -> Manifest:
    """What a centroid head adds to a manifest, and the output head, of which it reads a part."""
    head, count = manifest[OUTPUT_HEAD], centroids.num_centroids
    vocab, hidden = head.shape
    share = centroids.centroid_intermediate_top_k / count
    return {
        f"{CENTROIDS}.weight": replicated(count, hidden),
        TOKEN_ORDERING: replace(vector(vocab), read_share=share),
        OUTPUT_HEAD: replace(head, read_share=share),
    }


def _check_ordering(folder: Folder, ordering: StoredTensor) -> None:
    if ordering.file is None:  # it is random, or not downloaded yet
        return
    ids = TensorFile(ordering.file).integers(ordering.name)
    if ids.min() < 0 or ids.max() >= len(ids):
        raise folder.error(f"tensor {ordering.name} has ids outside the {len(ids)} tokens")


METHOD = Method(
    name="assistant",
    read=read,
    drafter="dist_specdec.drafters.assistant.drafter:Assistant",
    recognises=recognises,
)
