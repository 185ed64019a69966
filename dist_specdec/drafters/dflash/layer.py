"""The layers of a block drafter, whose rows attend to the context's keys and to their block's."""

from functools import cached_property

from torch import Tensor

from dist_specdec.drafters.dflash.config import DFlashSettings
from dist_specdec.drafters.interface import DrafterSetup
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.interface import PagedKv, Unsummed
from dist_specdec.layers.attention import Attention, QkvProjection
from dist_specdec.layers.mlp import GatedMlp
from dist_specdec.layers.norm import RmsNorm
from dist_specdec.layers.residual import Residual


class _Anchored(Batch):
    """For attending only: every row stands at its block's anchor, where its window then ends."""

    def __init__(self, reach: Batch, anchors: Tensor) -> None:
        super().__init__(reach.data)
        self.positions = anchors

    @cached_property
    def runs(self) -> list[tuple[int, range]]:
        """A run for each row, since positions repeat."""
        rows = zip(self.slots.tolist(), self.positions.tolist(), strict=True)
        return [(slot, range(position, position + 1)) for slot, position in rows]


class BlockAttention(Attention):
    """Attention whose keys and values are projected apart from queries, which context rows lack."""

    def __init__(self, setup: DrafterSetup[DFlashSettings], index: int) -> None:
        shape, settings = setup.draft.checkpoint.shape, setup.draft.settings
        attention = setup.shard, f"layers.{index}.self_attn", shape.layers[index], shape.eps
        super().__init__(*attention, writes=False)
        self._keys = QkvProjection(*attention, queries=False)
        self._causal = settings.causal[index]
        self._anchored = settings.anchored and bool(shape.layers[index].window)

    def _store(self, x: Tensor, rotation: Tensor, kv: PagedKv, batch: Batch) -> None:
        self._keys(x, rotation, kv, batch)

    def _attend(self, x: Tensor, rotation: Tensor, kv: PagedKv, batch: Batch) -> Tensor:
        self._store(x, rotation, kv, batch)
        reach = batch.causal() if self._causal else batch
        if self._anchored:
            reach = _Anchored(reach, batch.anchors)
        return super()._attend(x, rotation, kv, reach)


class BlockLayer:
    """Qwen3's layer over blocks. DSpark and DFlash 2 subclass it."""

    def __init__(self, setup: DrafterSetup, index: int) -> None:
        shard, shape = setup.shard, setup.draft.checkpoint.shape
        name = f"layers.{index}"
        self._attention = BlockAttention(setup, index)
        self._kv = setup.cache.layers[index]
        self.mlp = GatedMlp(shard, f"{name}.mlp", shape.activation)
        self.input_norm = RmsNorm(shard, f"{name}.input_layernorm", shape.eps)
        self.post_attention_norm = RmsNorm(shard, f"{name}.post_attention_layernorm", shape.eps)

    def store(self, x: Tensor, rotation: Tensor, batch: Batch) -> None:
        """Write the keys and values of context rows."""
        self._attention.store(x, rotation, self._kv, batch)

    def attend(self, x: Tensor, rotation: Tensor, batch: Batch) -> Unsummed:
        """Store the rows of some blocks, and attend from each."""
        return self._attention.unsummed(x, rotation, self._kv, batch)

    def __call__(self, x: Residual, rotation: Tensor, batch: Batch) -> Residual:
        x = x.plus(self.attend(x.operand(self.input_norm), rotation, batch))
        return x.plus(self.mlp.unsummed(x.operand(self.post_attention_norm)))
