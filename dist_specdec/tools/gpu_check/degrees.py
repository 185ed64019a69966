"""A check that layers give the same bits at every TP degree. One device plays each rank in turn."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_specdec.checkpoint.weights import Weights
from dist_specdec.config.caches import PAGE, pages_for
from dist_specdec.config.plan import Checkpoint
from dist_specdec.config.sharding import head_share
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.interface import Kernels, PagedKv, Unsummed
from dist_specdec.kernels.selection import choose_kernels
from dist_specdec.layers.attention import Attention, Rotary
from dist_specdec.layers.mlp import GatedMlp
from dist_specdec.layers.norm import RmsNorm
from dist_specdec.layers.residual import Residual
from dist_specdec.layers.shard import Shard
from dist_specdec.layers.vocabulary import Vocabulary
from dist_specdec.parallel.group import Group
from dist_specdec.tools.gpu_check.checks import Check
from dist_specdec.tools.gpu_check.models import PERIOD, Gemma

DEGREES = (2, 3, 4, 8)  # each is compared with TP 1
ROWS = (1, 40)  # decoding and prefill, which take different tiles
_CONTEXT = 4400  # so many keys that attention's lanes each take more than one span of them
# Builds one rank's part of a layer, as a function from `[rows, hidden]` to that rank's result.
Layer = Callable[[Shard, Checkpoint, torch.dtype], Callable[[Tensor], Tensor]]


class RanksInTurn(Group):
    """A rank of a group whose members run one after another, and make one collective each.

    They share `sent`. Only the last has seen what all sent, so only its result means anything.
    """

    def __init__(self, rank: int, size: int) -> None:
        super().__init__(rank, size)
        self.sent: list[Tensor] = []

    def all_gather(self, x: Tensor) -> Tensor:
        self.sent.append(x.clone())
        return torch.stack(self.sent + [x] * (self.size - len(self.sent)))


def _between_norms(
    shard: Shard, model: Checkpoint, block: Callable[[Tensor], Unsummed]
) -> Callable[[Tensor], Tensor]:
    """A block as Gemma runs it. It gives `[rows, the residual stream | the next block's input]`."""
    before, after, following = (
        RmsNorm(shard, f"layers.0.{place}_layernorm", model.shape.eps)
        for place in ("input", "post_attention", "pre_feedforward")
    )

    def run(x: Tensor) -> Tensor:
        stream = Residual(shard.kernels, x)
        stream = stream.plus(block(stream.operand(before)), after)
        operand = stream.operand(following)
        return torch.cat([stream.value(), operand.float()], 1)

    return run


def _attention(
    index: int, shard: Shard, model: Checkpoint, kv_dtype: torch.dtype
) -> Callable[[Tensor], Tensor]:
    """A layer's attention, for the last rows of a long sequence."""
    shape, device = model.shape.layers[index], shard.kernels.device
    attention = Attention(shard, f"layers.{index}.self_attn", shape, model.shape.eps)
    rotary = Rotary(shard, shape.rope)
    _, held = head_share(shape, shard.group.rank, shard.group.size)
    pages = pages_for(_CONTEXT)

    def history(head: int) -> Tensor:
        generator = torch.Generator(device).manual_seed(head)
        return torch.randn(pages, 2, PAGE * shape.head_dim, generator=generator, device=device)

    pool = torch.stack([history(head) for head in held], 1).to(kv_dtype)
    kv = PagedKv(pool, torch.arange(pages, dtype=torch.int32, device=device)[None])

    def block(x: Tensor) -> Unsummed:
        batch = Batch.of_runs([(0, _CONTEXT - len(x), [0] * len(x))], device)
        return attention.unsummed(x, rotary(batch), kv, batch)

    return _between_norms(shard, model, block)


def _mlp(shard: Shard, model: Checkpoint, _: torch.dtype) -> Callable[[Tensor], Tensor]:
    mlp = GatedMlp(shard, "layers.0.mlp", model.shape.activation)
    return _between_norms(shard, model, mlp.unsummed)


def _head(shard: Shard, model: Checkpoint, _: torch.dtype) -> Callable[[Tensor], Tensor]:
    vocabulary = Vocabulary(shard, model.shape)
    widest = max(vocabulary.widths)

    def run(x: Tensor) -> Tensor:
        logits = vocabulary.logits(x)
        parts = shard.group.all_gather(F.pad(logits, (0, widest - logits.shape[1])))
        return torch.cat([p[:, :n] for p, n in zip(parts, vocabulary.widths, strict=True)], 1)

    return run


LAYERS: dict[str, Layer] = {
    "sliding attention": partial(_attention, 0),
    "full attention": partial(_attention, PERIOD - 1),
    "MLP": _mlp,
    "head": _head,
}


def layer_outputs(
    kernels: Kernels, model: Checkpoint, layer: Layer, kv_dtype: torch.dtype, tp: int
) -> Tensor:
    """A layer's results at one degree, for a pass of each of `ROWS`: `[all those rows, width]`."""
    generator = torch.Generator(kernels.device).manual_seed(0)
    x = torch.randn(sum(ROWS), model.shape.hidden, generator=generator, device=kernels.device)
    weights = Weights(model, kernels.device, lambda _: None)
    sent: list[list[Tensor]] = [[] for _ in ROWS]
    for rank in range(tp):
        group = RanksInTurn(rank, tp)
        run = layer(Shard(kernels, group, weights), model, kv_dtype)
        results = []
        for rows, sent_in_pass in zip(x.split(list(ROWS)), sent, strict=True):
            group.sent = sent_in_pass
            results.append(run(rows))
    return torch.cat(results)


def assert_same_at_every_degree(
    kernels: Kernels,
    model: Checkpoint,
    layer: Layer,
    kv_dtype: torch.dtype,
    degrees: Sequence[int] = DEGREES,
) -> None:
    """Fail unless the layer gives TP 1's very bits at each of the degrees."""
    outputs_at = partial(layer_outputs, kernels, model, layer, kv_dtype)
    whole = outputs_at(1)
    if not whole.std() > 0:
        raise AssertionError("the result at TP 1 is constant, or not a number")
    for tp in degrees:
        if changed := int((outputs_at(tp) != whole).sum()):
            raise AssertionError(f"{changed} of {whole.numel()} values differ at TP {tp}")


def cases(model: Gemma, device: torch.device, **options: object) -> Iterator[Check]:
    """The named checks: each layer in bf16, and with INT4 weights and an FP8 cache."""

    def check(layer: Layer, int4: bool, kv_dtype: torch.dtype) -> None:
        plan = replace(model, int4=int4).plan(**options)
        kernels = choose_kernels(plan.options, plan.target.shape, device, torch.bfloat16)
        assert_same_at_every_degree(kernels, plan.target, layer, kv_dtype)

    forms = {"bf16": (False, torch.bfloat16), "INT4 and FP8 KV": (True, torch.float8_e4m3fn)}
    for form, (int4, kv_dtype) in forms.items():
        for name, layer in LAYERS.items():
            if not (int4 and layer is _head):  # which stays in bf16
                run = partial(check, layer, int4, kv_dtype)
                yield f"{name}, {form}: the same bits at every TP degree", run
