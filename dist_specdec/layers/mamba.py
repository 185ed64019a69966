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
from dist_specdec.layers.linear import Linear, RowParallelLinear
from dist_specdec.layers.shard import Shard


class Mamba:
    """One Mamba-2 mixer, `[rows, hidden]` to `[rows, hidden]`, computed in torch."""

    def __init__(self, shard: Shard, module: str, shape: MambaShape, eps: float) -> None:
        shard.forbid_replay()
        self._kernels = shard.kernels
        self._shape = shape
        self._eps = eps
        # The sections of in_proj: the gate, then x, B and C, which are convolved, then the steps.
        sections = [rows for (rows,) in shard.slices(f"{module}.in_proj.weight")]
        self._gate, *self._inputs = (
            Linear(shard, f"{module}.in_proj", section=index) for index in range(len(sections))
        )
        self._out = RowParallelLinear(shard, f"{module}.out_proj")

        self._widths = [len(rows) for rows in sections[1:4]]  # of this rank's x, B and C
        self._groups = self._widths[1] // shape.state
        self._parts = state_parts(shape, self._groups)
        self._filter = shard.tensor(f"{module}.conv1d.weight")[:, 0].T.double()
        self._bias = shard.tensor(f"{module}.conv1d.bias") if shape.conv_bias else 0.0
        self._step_bias = shard.tensor(f"{module}.dt_bias")
        self._skip = shard.tensor(f"{module}.D")
        self._rates = -shard.tensor(f"{module}.A_log").double().exp()
        self._norm = shard.tensor(f"{module}.norm.weight")
        self._ones = self._norm.new_ones(shape.inner // shape.groups)

    def __call__(self, x: Tensor, cache: PagedKv, batch: Batch) -> Tensor:
        kernels = self._kernels
        inputs = kernels.concat([project(x) for project in self._inputs])
        pages = cache.table[[slot for slot, _ in batch.runs], 0].tolist()
        runs = [positions for _, positions in batch.runs]
        scanned = [
            self._scan(rows, cache.pool[page], positions.start)
            for rows, page, positions in zip(
                inputs.split([len(positions) for positions in runs]), pages, runs, strict=True
            )
        ]
        y = kernels.gated(kernels.concat([self._gate(x), torch.cat(scanned)]), "silu")
        y = kernels.rms_norm(y.view(-1, len(self._ones)), self._ones, self._eps).view_as(y)
        return self._out(y * self._norm)

    def _scan(self, inputs: Tensor, page: Tensor, start: int) -> Tensor:
        """Run the recurrence over one sequence's rows, from position `start`.

        It takes `[rows, x | B | C | steps]` to `[rows, inner]`, and updates the state in `page`.
        """
        shape = self._shape
        reach = shape.kernel - 1  # the earlier rows that the convolution reads
        if start == 0:
            page.zero_()
        stored, recent, position = page.split(self._parts)
        recent, position = recent.view(reach + MAX_CHAIN, -1), position.view(torch.int32)
        replayed = start - int(position)
        assert 0 <= replayed <= MAX_CHAIN
        rows = torch.cat([recent[: reach + replayed], inputs])
        count = len(rows) - reach
        x, b, c, decay, step = self._terms(rows)
        settled = max(replayed + 1, count - MAX_CHAIN)  # a pass starts with a committed token

        state = stored.view(self._groups, -1, shape.head_dim, shape.state)
        pushes = x * step
        outputs = []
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
        """The terms of the recurrence. The first `kernel - 1` rows only feed the convolution.

        They are x `[rows, groups, heads, head_dim]`, B and C `[rows, groups, state]`, then the
        decay and the step `[rows, groups, heads, 1]`.
        """
        shape = self._shape
        width = sum(self._widths)
        count = len(rows) - shape.kernel + 1
        wide = rows.double()
        mixed = self._filter[0] * wide[:count, :width] + self._bias
        for offset in range(1, shape.kernel):
            mixed += self._filter[offset] * wide[offset : offset + count, :width]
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
