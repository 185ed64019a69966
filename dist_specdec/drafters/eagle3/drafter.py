"""The EAGLE-3 head. Row t reads token t + 1 and the target's feature at t, and predicts t + 2."""

import torch
from torch import Tensor

from dist_specdec.config.plan import Draft
from dist_specdec.drafters.common.chain import ChainDrafter
from dist_specdec.drafters.eagle3.config import Eagle3Settings
from dist_specdec.drafters.interface import DrafterSetup
from dist_specdec.kernels.batch import Batch
from dist_specdec.layers.attention import Rotary
from dist_specdec.layers.linear import Linear, RowParallelLinear
from dist_specdec.layers.norm import RmsNorm
from dist_specdec.layers.shard import Shard
from dist_specdec.layers.vocabulary import Vocabulary
from dist_specdec.models.llama.model import LlamaLayer


def _norm_if_stored(shard: Shard, module: str, eps: float) -> RmsNorm | None:
    return RmsNorm(shard, module, eps) if f"{module}.weight" in shard.weights else None


class _TapProjection:
    """Turns taps into a feature: `[rows, taps x the target's width]` to `[rows, hidden]`."""

    def __init__(self, shard: Shard, taps: int, eps: float) -> None:
        self._kernels = shard.kernels
        self._whole_norm = _norm_if_stored(shard, "input_norm", eps)
        norms = (_norm_if_stored(shard, f"fc_norm.{index}", eps) for index in range(taps))
        self._tap_norms = list(filter(None, norms))
        self._fc = RowParallelLinear(shard, "fc")

    def __call__(self, taps: Tensor) -> Tensor:
        kernels = self._kernels
        if self._whole_norm:
            taps = self._whole_norm(taps)
        if norms := self._tap_norms:
            pairs = zip(norms, taps.chunk(len(norms), 1), strict=True)
            taps = kernels.concat([norm(kernels.take_rows(tap, None)) for norm, tap in pairs])
        return self._fc(kernels.take_rows(taps[:, self._fc.inputs], None))


class _Layer(LlamaLayer):
    """Llama's layer. If it is fused, its attention reads the embedding beside the state."""

    def __init__(self, shard: Shard, draft: Draft[Eagle3Settings], index: int) -> None:
        super().__init__(shard, draft.checkpoint.shape, index)
        name, eps = f"layers.{index}.hidden_norm", draft.checkpoint.shape.eps
        self._hidden_norm = _norm_if_stored(shard, name, eps)
        self._concat = shard.kernels.concat
        self._norm_before_residual = draft.settings.norm_before_residual

    def begin(self, state: Tensor, embedded: Tensor) -> tuple[Tensor, Tensor]:
        """The residual, and the attention's input."""
        if not self._hidden_norm:
            return state, self.input_norm(state)
        normed = self._hidden_norm(state)
        inputs = self._concat([self.input_norm(embedded), normed])
        return normed if self._norm_before_residual else state, inputs


class Eagle3(ChainDrafter):
    """Drafts from the target's taps. Past the committed rows, its own state stands in for them."""

    def __init__(self, setup: DrafterSetup[Eagle3Settings]) -> None:
        shard, draft = setup.shard, setup.draft
        shape, settings = draft.checkpoint.shape, draft.settings
        self._kv = setup.cache.layers
        projects = "fc.weight" in shard.weights
        self._project = _TapProjection(shard, len(draft.taps), shape.eps) if projects else None
        self._embedding_norm = _norm_if_stored(shard, "enorm", shape.eps)
        self._mix = Linear(shard, "eh_proj") if "eh_proj.weight" in shard.weights else None
        self._layers = [_Layer(shard, draft, index) for index in range(len(shape.layers))]
        self._rotary = Rotary(shard, shape.layers[0].rope)
        self._norm = RmsNorm(shard, "norm", shape.eps)
        self._norm_output = settings.norm_output
        ids = torch.tensor(settings.target_ids)
        vocabulary = Vocabulary(shard, shape, ids, settings.embedding_scale)
        super().__init__(setup, vocabulary, self._forward)

    def state_from(self, taps: Tensor) -> Tensor:
        return self._project(taps) if self._project else taps

    def write_keys(self, batch: Batch, *carried: Tensor) -> None:
        self._forward(batch, carried[0], keys_only=True)

    def _forward(self, batch: Batch, state: Tensor, keys_only: bool = False) -> tuple[Tensor, ...]:
        """The output head's input, and the state that stands in for the next row's feature.

        `keys_only` stops at the last layer's keys and values, which is all that later rows need.
        """
        embedded = self._vocabulary.embed(batch.tokens)
        rotation = self._rotary(batch)
        if self._mix:
            first = self._embedding_norm(embedded) if self._embedding_norm else embedded
            state = self._mix(self._kernels.concat([first, state]))
        for layer, kv in zip(self._layers, self._kv, strict=True):
            residual, inputs = layer.begin(state, embedded)
            if keys_only and layer is self._layers[-1]:
                layer.attention.store(inputs, rotation, kv, batch)
                return ()
            attended = layer.attention.unsummed(inputs, rotation, kv, batch)
            state = layer.finish(residual, attended, batch)
        normed = self._norm(state)
        return normed, normed if self._norm_output else state
