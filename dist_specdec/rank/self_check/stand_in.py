"""Stand-ins for a model: one layer of each of its kinds, with random weights and few tokens.

They have the model's widths and formats, so a check runs the very kernels that will serve, and
compiles little else. In them no rounding can change which expert or key is chosen: experts run
beside the layers, on a seeded routing, and an indexer chooses every key. The choices are checked
apart. Mamba and encoders launch no kernels of their own, so a plain Llama layer stands for them.
"""

from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor

from dist_specdec.checkpoint.quantization.slicing import group_within
from dist_specdec.checkpoint.weights import Weights
from dist_specdec.config.caches import page_shape, pages_for
from dist_specdec.config.options import Options
from dist_specdec.config.plan import Checkpoint
from dist_specdec.config.shapes import AttentionShape, ModelShape
from dist_specdec.config.sharding import INPUTS
from dist_specdec.config.tensors import (
    EMBEDDING,
    OUTPUT_HEAD,
    Dialect,
    Quantization,
    StoredTensor,
    TensorSpec,
)
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.interface import Kernels, PagedKv
from dist_specdec.layers.attention_group import AttentionGroup
from dist_specdec.layers.shard import Shard
from dist_specdec.models.registry import FAMILIES
from dist_specdec.parallel.group import Group
from dist_specdec.planning.grouping import with_attention_groups
from dist_specdec.protocol import Admission, Sampling
from dist_specdec.rank.self_check.experts import LoadedMixture, Mixture, mixtures

SLOTS = 2  # so that one sequence can be run in two ways
_MAX_VOCAB = 8192
_MAX_ROWS = 2048  # a larger pass takes no other kernel, only more time
_PLAIN_FAMILY = "llama"


@dataclass(frozen=True)
class StandIn:
    """A stand-in before it is loaded, and the ranks that hold it."""

    checkpoint: Checkpoint
    group: Group
    quantize: bool  # as for `Shard`
    options: Options
    mixtures: tuple[Mixture, ...] = ()  # that run beside its layers
    attention_groups: int = 1

    def kv_dtype(self, kernels: Kernels) -> torch.dtype:
        return torch.float8_e4m3fn if self.options.kv_cache_dtype == "float8" else kernels.dtype


class _Format(NamedTuple):
    """How a matrix is quantized, whatever its shape."""

    dialect: Dialect
    codes: str
    scales: str
    zeros: bool
    group: int | None  # None for a whole row


def stand_ins(
    model: Checkpoint, group: Group, quantize: bool, options: Options, attention_groups: int = 1
) -> list[StandIn]:
    """One stand-in for each format in which the matrices of the model's layers are stored."""
    shape = _cut_down(model.shape, _most_rows(options))
    manifest = with_attention_groups(FAMILIES[shape.architecture].manifest(shape), attention_groups)
    tables = {name: _format(model.tensors.get(name)) for name in (EMBEDDING, OUTPUT_HEAD)}
    formats = dict.fromkeys(
        _format(model.tensors[name])
        for name, _ in model.alike_tensors
        if len(model.manifest[name].shape) == 2
        and not (model.manifest[name].fp32 or model.manifest[name].never_rounded or name in tables)
    )

    def stand_in(layers: _Format | None) -> StandIn:
        tensors = {
            name: _random(name, spec, tables.get(name, layers), group.size)
            for name, spec in manifest.items()
        }
        checkpoint = Checkpoint(shape, tensors, manifest)
        return StandIn(checkpoint, group, quantize, options, attention_groups=attention_groups)

    if not formats:  # a drafter of the user's own has no matrices
        return []
    first, *others = map(stand_in, formats)
    return [replace(first, mixtures=mixtures(model, group)), *others]


def _most_rows(options: Options) -> int:
    """The length of a stand-in's sequences: the engine's largest prefill."""
    return min(options.max_batch_tokens, _MAX_ROWS)


def _cut_down(shape: ModelShape, rows: int) -> ModelShape:
    layers = tuple(dict.fromkeys(_plain_attention(layer, rows) for layer in shape.layers))
    cut = replace(shape, vocab=min(shape.vocab, _MAX_VOCAB), layers=layers)
    if shape.per_layer:
        cut = replace(cut, per_layer=replace(shape.per_layer, vocab=cut.vocab))
    if any(shape.experts) or shape.mixers or shape.encoder:
        cut = replace(cut, intermediate=shape.hidden, experts=(), mixers=(), encoder=None)
        return replace(cut, architecture=_PLAIN_FAMILY)
    family = shape.architecture if shape.architecture in FAMILIES else _PLAIN_FAMILY
    return replace(cut, architecture=family, experts=())


def _plain_attention(layer: AttentionShape, rows: int) -> AttentionShape:
    """A layer with KV of its own, whose scores are near 1 with random weights."""
    if latent := layer.latent:
        if latent.indexer and latent.indexer.chosen < rows:
            latent = replace(latent, indexer=replace(latent.indexer, chosen=rows))
        return replace(layer, latent=latent, scale=(latent.nope_dim + latent.rope_dim) ** -0.5)
    return replace(layer, borrows=None, scale=1.0 if layer.head_norms else layer.head_dim**-0.5)


def _format(stored: StoredTensor | None) -> _Format | None:
    if stored is None or (how := stored.quantization) is None:
        return None
    group = how.group if how.group < stored.shape[1] else None
    return _Format(how.dialect, stored.dtype, how.scales.dtype, how.zeros is not None, group)


def _random(name: str, spec: TensorSpec, form: _Format | None, ranks: int) -> StoredTensor:
    """A tensor without a file: in that format if it is a matrix that the ranks can then divide."""
    plain = StoredTensor("a stand-in", None, name, spec.shape, "F32")
    if form is None or len(spec.shape) != 2:
        return plain
    outputs, inputs = spec.shape
    group = min(form.group or inputs, inputs)
    scales = replace(
        plain, name=f"{name}_scale", shape=(outputs, -(-inputs // group)), dtype=form.scales
    )
    how = Quantization(form.dialect, group, 1, scales, scales if form.zeros else None)
    quantized = replace(plain, dtype=form.codes, quantization=how)
    shares = [range(inputs)]
    if spec.split and spec.split.axis == INPUTS:
        shares = [held for rank in range(ranks) for _, held in spec.slices(rank, ranks)]
    return quantized if all(group_within(quantized, held) for held in shares if held) else plain


def _holding_every_slot(options: Options, rank: int, device: torch.device) -> AttentionGroup:
    """A rank's attention group, told that all sequences are its own, so that none is left idle."""
    group = AttentionGroup(options, rank, device)
    group.admit([Admission(slot, 0, Sampling(), (), group.index) for slot in range(SLOTS)])
    return group


class LoadedStandIn:
    """One rank's shard of a stand-in, with KV for `SLOTS` sequences of `rows` tokens."""

    def __init__(self, stand_in: StandIn, kernels: Kernels) -> None:
        options, group, shape = stand_in.options, stand_in.group, stand_in.checkpoint.shape
        weights = Weights(stand_in.checkpoint, kernels.device, lambda _: None)
        shard = Shard(
            kernels, group, weights, quantize=stand_in.quantize, tp_invariant=options.exact
        )
        if stand_in.attention_groups > 1:
            shard.attention_group = _holding_every_slot(options, group.rank, kernels.device)
        self._model = FAMILIES[shape.architecture].model_class()(shard, shape)
        self._mixtures = [
            LoadedMixture(each, kernels, group, stand_in.quantize) for each in stand_in.mixtures
        ]
        self._device = kernels.device
        self.rows = _most_rows(options)
        [(self.own_tokens,)] = shard.slices(EMBEDDING)
        self.all_tokens = range(shape.vocab)

        pages = SLOTS * pages_for(self.rows)
        table = torch.arange(pages, dtype=torch.int32, device=kernels.device).flip(0)
        dtype = stand_in.kv_dtype(kernels)
        members = group.size // stand_in.attention_groups
        pools = (
            table.new_zeros(pages, *page_shape(layer, group.rank % members, members), dtype=dtype)
            for layer in shape.layers
        )
        self._cache = SimpleNamespace(layers=[PagedKv(p, table.view(SLOTS, -1)) for p in pools])

    def batch(self, tokens: range, positions: range, slot: int = 0, seed: int = 0) -> Batch:
        """Some positions of the sequence that the seed draws from `tokens`."""
        generator = torch.Generator().manual_seed(seed)
        drawn = torch.randint(tokens.start, tokens.stop, (self.rows,), generator=generator)
        run = drawn[positions.start : positions.stop].tolist()
        return Batch.of_runs([(slot, positions.start, run)], self._device)

    def forward(self, batch: Batch) -> tuple[Tensor, ...]:
        """The first layer's output, this rank's logits and any mixtures' sums: `[rows, n]`."""
        hidden, tap = self._model.forward(self._cache, (1,), batch)
        sums = [mixture.forward(batch) for mixture in self._mixtures]
        return tap, self._model.vocabulary.logits(hidden), *sums
