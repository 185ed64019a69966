"""Mamba-2, split by group of heads, over a state that a rejection can take back.

A recurrent state cannot be trimmed. So a sequence's page holds the state at the last row that is
surely not a draft, and the inputs of the rows since. The next pass replays those that were kept.
Rows are scanned one at a time, so the result does not depend on how they were cut into passes.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_specdec.config.caches import state_parts
from dist_specdec.config.options import MAX_CHAIN
from dist_specdec.config.shapes import MambaShape
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.interface import PagedKv
from dist_specdec.layers.linear import ColumnParallel, RowParallel
from dist_specdec.layers.shard import Shard


class Mamba:
    def __init__(self, shard: Shard, module: str, shape: MambaShape, eps: float) -> None:
        self._kernels, self._shape, self._eps = shard.kernels, shape, eps
        groups = shard.share(shape.groups)

        def mine(offset: int, total: int) -> range:
            each = total // shape.groups
            return range(offset + groups.start * each, offset + groups.stop * each)

        def read(name: str, *spans: range) -> Tensor:
            parts = (shard.weights.read(f"{module}.{name}", torch.float32, s) for s in spans)
            return torch.cat(list(parts))

        # in_proj gives the gate, then x, B and C, which are convolved, then the time steps.
        inner, wide = shape.inner, shape.groups * shape.state
        convolved = [mine(0, inner), mine(inner, wide), mine(inner + wide, wide)]
        spans = [range(inner + span.start, inner + span.stop) for span in convolved]
        spans += [mine(inner + shape.convolved, shape.heads)]
        self._gate, *self._inputs = (
            ColumnParallel(shard, {f"{module}.in_proj": span}) for span in (convolved[0], *spans)
        )
        self._out = RowParallel(shard, f"{module}.out_proj", convolved[0])

        self._groups, self._widths = len(groups), [len(span) for span in convolved]
        self._parts = state_parts(shape, len(groups))
        self._taps = read("conv1d.weight", *convolved)[:, 0].T.double()
        self._bias = read("conv1d.bias", *convolved) if shape.conv_bias else 0.0
        heads = mine(0, shape.heads)
        self._step_bias, self._skip = read("dt_bias", heads), read("D", heads)
        self._rates = -read("A_log", heads).double().exp()
        self._norm = read("norm.weight", convolved[0])
        self._ones = self._norm.new_ones(inner // shape.groups)

    def __call__(self, x: Tensor, cache: PagedKv, batch: Batch) -> Tensor:
        kernels = self._kernels
        inputs = kernels.concat([project(x) for project in self._inputs])
        pages = cache.table[[slot for slot, _ in batch.runs], 0].tolist()
        runs = [positions for _, positions in batch.runs]
        scanned = [
            self._scan(own, cache.pool[page], positions.start)
            for own, page, positions in zip(
                inputs.split([len(positions) for positions in runs]), pages, runs, strict=True
            )
        ]
        y = kernels.gated(kernels.concat([self._gate(x), torch.cat(scanned)]), "silu")
        y = kernels.rms_norm(y.view(-1, len(self._ones)), self._ones, self._eps).view_as(y)
        return self._out(y * self._norm)

    def _scan(self, inputs: Tensor, page: Tensor, start: int) -> Tensor:
        """One sequence's `[rows, x | B | C | steps]`, from position `start`, to `[rows, inner]`."""
        shape, reach = self._shape, self._shape.kernel - 1
        if start == 0:
            page.zero_()
        stored, recent, position = page.split(self._parts)
        recent, position = recent.view(reach + MAX_CHAIN, -1), position.view(torch.int32)
        replayed = start - int(position)
        assert 0 <= replayed <= MAX_CHAIN
        rows = torch.cat([recent[: reach + replayed], inputs])
        count, (x, b, c, decay, step) = len(rows) - reach, self._terms(rows)
        settled = max(replayed + 1, count - MAX_CHAIN)  # a pass starts with a committed token

        state = stored.view(self._groups, -1, shape.head_dim, shape.state)
        pushes, outputs = x * step, []
        for row in range(count):
            state = state * decay[row, ..., None] + pushes[row, ..., None] * b[row, :, None, None]
            if row >= replayed:
                outputs.append(state.flatten(1, 2).double() @ c[row, :, :, None].double())
            if row + 1 == settled:
                stored.copy_(state.flatten())
        recent[: len(rows) - settled] = rows[settled:]
        position += settled
        skipped = x[replayed:] * self._skip.view(self._groups, -1, 1)
        return torch.stack(outputs).flatten(1).float() + skipped.flatten(1)

    def _terms(self, rows: Tensor) -> tuple[Tensor, ...]:
        """x `[rows, groups, heads, head_dim]`, B and C `[rows, groups, state]`, then the decay and
        the step `[rows, groups, heads, 1]`. The first `kernel - 1` rows only feed the convolution.
        """
        shape, width = self._shape, sum(self._widths)
        count, wide = len(rows) - shape.kernel + 1, rows.double()
        mixed = self._taps[0] * wide[:count, :width] + self._bias
        for offset in range(1, shape.kernel):
            mixed += self._taps[offset] * wide[offset : offset + count, :width]
        x, b, c = F.silu(mixed).float().split(self._widths, 1)
        step = F.softplus(wide[-count:, width:] + self._step_bias).clamp(*shape.step_limits)
        by_group = count, self._groups, -1
        return (
            x.reshape(*by_group, shape.head_dim),
            b.reshape(by_group),
            c.reshape(by_group),
            (step * self._rates).exp().float().view(*by_group, 1),
            step.float().view(*by_group, 1),
        )
