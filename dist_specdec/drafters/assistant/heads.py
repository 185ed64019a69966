"""Fitting an assistant's attention to the KV cache that it reads on the target's ranks."""

from dataclasses import replace

from dist_specdec.config.plan import Checkpoint
from dist_specdec.config.shapes import AttentionShape, ModelShape
from dist_specdec.config.sharding import head_share
from dist_specdec.errors import CheckpointError

ANOTHER_TARGET = "this assistant was made for another target"


def borrowed_layer(layer: AttentionShape, target: ModelShape) -> int:
    """The target layer whose KV cache this layer reads: the last of its type to have one.

    It may have fewer query heads than the target, as those of E2B and E4B do.
    """

    def keys(of: AttentionShape) -> str:
        window = f", a window of {of.window}" if of.window else ""
        return f"{of.kv_heads} KV heads of {of.head_dim}{window}"

    alike = [
        index
        for index, other in enumerate(target.layers)
        if bool(other.window) == bool(layer.window) and other.borrows is None
    ]
    lender = target.layers[alike[-1]] if alike else None
    if lender is None or keys(lender) != keys(layer) or lender.heads % layer.heads:
        kind = "sliding" if layer.window else "full"
        theirs = f"{lender.heads} heads, {keys(lender)}" if lender else "no such layer"
        raise CheckpointError(
            f"{ANOTHER_TARGET}: its {kind} layers have {layer.heads} heads, {keys(layer)}, "
            f"and this target has {theirs}"
        )
    return alike[-1]


def divided_like(target: ModelShape, assistant: Checkpoint, ranks: int) -> Checkpoint:
    """The assistant, such that each of so many ranks needs just the KV heads that it has.

    Fewer query heads may fall to the ranks otherwise than the target's do, or leave a rank with
    none. Each is then repeated until they are as many as the target's, which changes no result.
    """
    layers, manifest = list(assistant.shape.layers), dict(assistant.manifest)
    for index, layer in enumerate(assistant.shape.layers):
        assert layer.borrows is not None
        lender = target.layers[layer.borrows]
        if ranks <= layer.heads and _kv_by_rank(layer, ranks) == _kv_by_rank(lender, ranks):
            continue
        layers[index] = replace(layer, heads=lender.heads)
        for module in "q_proj", "o_proj":
            name = f"layers.{index}.self_attn.{module}.weight"
            manifest[name] = manifest[name].repeated(lender.heads // layer.heads)
    shape = replace(assistant.shape, layers=tuple(layers))
    return replace(assistant, shape=shape, manifest=manifest)


def _kv_by_rank(layer: AttentionShape, ranks: int) -> list[range]:
    return [head_share(layer, rank, ranks)[1] for rank in range(ranks)]
