"""DSpark's Markov heads: a low-rank bias on a row's logits, from the token before its draft."""

from torch import Tensor

from dist_specdec.drafters.dspark.config import MarkovType
from dist_specdec.layers.linear import Linear
from dist_specdec.layers.shard import Shard

_EMBEDDING = "markov_head.markov_w1"
_OUTPUT = "markov_head.markov_w2"


class MarkovHead:
    """The `vanilla` head, whose features are the previous token's embedding.

    Features, embeddings and the recurrent head's state are all `[rows, rank]`.
    """

    def __init__(self, shard: Shard, head_rows: range) -> None:
        """`head_rows` are the rows of the output head that this rank holds."""
        kernels = self._kernels = shard.kernels
        self._table = shard.once(
            [_EMBEDDING], "table", lambda: kernels.pack_table(shard.matrix(_EMBEDDING))
        )
        self._output = shard.once(
            [_OUTPUT],
            ("head", head_rows, shard.quantize),
            lambda: kernels.pack(
                shard.weights.matrix(f"{_OUTPUT}.weight", kernels.dtype, head_rows), shard.quantize
            ),
        )

    def step(
        self, previous: Tensor, hidden: Tensor, rows: Tensor, state: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The features after each of the `previous` tokens, and the next state if it keeps one.

        `hidden[rows]` are the block's states at these drafts. A block starts with no `state`.
        """
        return self._embed(previous), None

    def bias(self, features: Tensor) -> Tensor:
        """What the features add to the logits: `[rows, this rank's tokens]`."""
        return self._kernels.linear(features, self._output)

    def _embed(self, tokens: Tensor) -> Tensor:
        return self._kernels.embed(tokens, self._table, 0, 1.0)


class GatedMarkovHead(MarkovHead):
    """The `gated` head, in which the block's state decides how much of the embedding counts."""

    def __init__(self, shard: Shard, head_rows: range) -> None:
        super().__init__(shard, head_rows)
        self._gate = Linear(shard, "markov_head.gate_proj")

    def step(
        self, previous: Tensor, hidden: Tensor, rows: Tensor, state: Tensor | None
    ) -> tuple[Tensor, None]:
        kernels, embedded = self._kernels, self._embed(previous)
        gate = self._gate(kernels.concat([kernels.take_rows(hidden, rows), embedded]))
        return kernels.blocks.blend(gate, embedded, None), None


class RecurrentMarkovHead(MarkovHead):
    """The `rnn` head: a gated cell, whose state sums up all the block's earlier drafts."""

    def __init__(self, shard: Shard, head_rows: range) -> None:
        super().__init__(shard, head_rows)
        self._joint = Linear(shard, "markov_head.joint_proj")

    def step(
        self, previous: Tensor, hidden: Tensor, rows: Tensor, state: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        kernels, embedded = self._kernels, self._embed(previous)
        if state is None:
            state = kernels.add(embedded, embedded, scale=0.0)  # zeros, in a way that is recorded
        joint = self._joint(kernels.concat([state, embedded, kernels.take_rows(hidden, rows)]))
        gate, candidate, output = (kernels.take_rows(part, None) for part in joint.chunk(3, 1))
        return self._tanh(output), kernels.blocks.blend(gate, state, self._tanh(candidate))

    def _tanh(self, x: Tensor) -> Tensor:
        return self._kernels.soft_cap(x, 1.0)


MARKOV_HEADS: dict[MarkovType, type[MarkovHead]] = {
    "vanilla": MarkovHead,
    "gated": GatedMarkovHead,
    "rnn": RecurrentMarkovHead,
}
