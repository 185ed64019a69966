"""DFlash. One pass over the newest token and a run of masks proposes the whole chain.

The cache's committed rows hold keys and values made straight from the target's taps. A block
writes its own past them, and the next catch-up overwrites those.
"""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from dist_specdec.cache.kv import KvCache
from dist_specdec.cache.sequence import pack_rows, take_rows
from dist_specdec.config.plan import Draft
from dist_specdec.config.shapes import ModelShape
from dist_specdec.drafters.common.chain import Sequences
from dist_specdec.drafters.common.taps import TapBuffer
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.interface import PagedKv
from dist_specdec.kernels.transfer import upload
from dist_specdec.layers.attention import Attention, Projection, Rotary
from dist_specdec.layers.linear import GatedMlp, RowParallel
from dist_specdec.layers.norm import RmsNorm
from dist_specdec.layers.sampler import Row, Sampler
from dist_specdec.layers.shard import Shard
from dist_specdec.layers.vocabulary import Vocabulary
from dist_specdec.protocol import Work


class _Anchored(Batch):
    """For attending only: every row stands at its block's anchor, where its window then ends."""

    def __init__(self, data: Tensor, anchors: Tensor) -> None:
        super().__init__(data)
        self.positions = anchors

    @cached_property
    def runs(self) -> list[tuple[int, range]]:
        """Positions repeat, so each row is a run."""
        rows = zip(self.slots.tolist(), self.positions.tolist(), strict=True)
        return [(slot, range(position, position + 1)) for slot, position in rows]


class _Layer:
    """Qwen3's, with keys and values projected apart from the queries, which context lacks."""

    def __init__(self, shard: Shard, shape: ModelShape, index: int, kv: PagedKv) -> None:
        name, self._add, self._kv = f"layers.{index}", shard.kernels.add, kv
        attention = shard, f"{name}.self_attn", shape.layers[index], shape.eps
        self._keys = Projection(*attention, queries=False)
        self._attention = Attention(*attention, writes=False)
        self._input_norm = RmsNorm(shard, f"{name}.input_layernorm", shape.eps)
        self._mlp_norm = RmsNorm(shard, f"{name}.post_attention_layernorm", shape.eps)
        self._mlp = GatedMlp(shard, f"{name}.mlp", shape)

    def store(self, x: Tensor, rotation: Tensor, batch: Batch) -> None:
        self._keys(x, rotation, self._kv, batch)

    def __call__(self, x: Tensor, rotation: Tensor, batch: Batch, reach: Batch) -> Tensor:
        """Keys are written where `batch` says, and read as far as `reach` does."""
        normed = self._input_norm(x)
        self.store(normed, rotation, batch)
        x = self._add(x, self._attention(normed, rotation, self._kv, reach))
        return self._add(x, self._mlp(self._mlp_norm(x)))


class DFlash:
    def __init__(self, shard: Shard, draft: Draft, cache: KvCache, target_vocab: int) -> None:
        shape, settings = draft.checkpoint.shape, draft.settings
        self._kernels, self._settings, self._eps = shard.kernels, settings, shape.eps
        self._taps = TapBuffer()
        self._mine = shard.share(shard.weights.stored("fc.weight").shape[1])
        self._fc = RowParallel(shard, "fc", self._mine)
        self._hidden_norm = RmsNorm(shard, "hidden_norm", shape.eps)
        self._layers = [_Layer(shard, shape, index, kv) for index, kv in enumerate(cache.layers)]
        self._anchored = [settings.anchored and bool(layer.window) for layer in shape.layers]
        self._rotary = Rotary(shard, shape.layers[0].rope)
        # The head is linear, so scaling its input scales the logits.
        self._norm_weight = shard.vector("norm") * settings.output_multiplier
        ids = torch.tensor(settings.target_ids)
        self._vocabulary = Vocabulary(shard, shape, ids, settings.embedding_scale)
        self._sampler = Sampler(shard, self._vocabulary, target_vocab)
        self._run_context = shard.replayable(self._context)
        self._run_blocks = shard.replayable(self._blocks)

    def observe(self, work: Sequence[Work], taps: Tensor) -> None:
        # Projected later, which spares the rejected rows, and a resting drafter most passes.
        self._taps.put(work, taps[:, self._mine.start : self._mine.stop])

    def propose(self, work: Sequence[Work], sequences: Sequences) -> Tensor:
        device, first = self._kernels.device, self._settings.first_row
        if behind := [w for w in work if w.draft_end > w.draft_start]:
            runs = [(w.slot, w.draft_start, [0] * (w.draft_end - w.draft_start)) for w in behind]
            self._run_context(self._taps.take(behind), pack_rows(runs, device))
        columns: list[tuple[int, ...]] = []
        wanted: list[int] = []
        rows: list[Row] = []
        for each in (w for w in work if w.chain):
            sequence, anchor = sequences[each.slot], each.draft_end
            wanted += range(len(columns) + first, len(columns) + first + each.chain)
            rows += [Row(sequence, depth) for depth in range(each.chain)]
            # Rows see those after them, so a block cut down to the chain would draft worse.
            size = max(each.scratch, first + each.chain)
            tokens = [sequence.tokens[anchor]] + [self._settings.mask_token] * (size - 1)
            shared = each.slot, anchor + size - 1, anchor
            columns += [(token, position, *shared) for position, token in enumerate(tokens, anchor)]
        if not rows:
            return torch.empty(0, dtype=torch.int32, device=device)
        (hidden,) = self._run_blocks(upload(list(zip(*columns, strict=True)), device))
        return self._sampler.sample(self._vocabulary.logits(take_rows(hidden, wanted)), rows)

    def _context(self, taps: Tensor, data: Tensor) -> tuple[()]:
        batch, features = Batch(data), self._hidden_norm(self._fc(taps))
        rotation = self._rotary(batch)
        for layer in self._layers:
            layer.store(features, rotation, batch)
        return ()

    def _blocks(self, data: Tensor) -> tuple[Tensor]:
        """`data` has two extra rows: the last and the first position of each row's block."""
        batch = Batch(data[:3])
        x, rotation = self._vocabulary.embed(batch.tokens), self._rotary(batch)
        for index, layer in enumerate(self._layers):
            own = data[:3] if self._settings.causal[index] else data[:4]
            reach = _Anchored(own, data[4]) if self._anchored[index] else Batch(own)
            x = layer(x, rotation, batch, reach)
        return (self._kernels.rms_norm(x, self._norm_weight, self._eps),)
