"""Multi-token prediction: the drafter that lies inside the target's checkpoint."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic import Field

from dist_specdec.checkpoint.folder import Folder, Shapes, match_tensors, naming
from dist_specdec.config.options import MAX_CHAIN, Chain
from dist_specdec.config.plan import FINAL, Checkpoint, Draft, StoredTensor
from dist_specdec.config.shapes import ModelShape
from dist_specdec.config.validation import validate
from dist_specdec.drafters.model.config import DraftSettings
from dist_specdec.errors import CheckpointError, ConfigError
from dist_specdec.models.common.mtp import LAYOUTS, PARTS, Modules
from dist_specdec.models.reading import FAMILIES, order_rows

log = logging.getLogger(__name__)

_COPIES = (".embed_tokens.weight", ".shared_head.head.weight")  # of the target's own
_LENT = ("embed_tokens.weight", "lm_head.weight")


class _Options(DraftSettings):
    form: Literal["repeated", "per_depth"] | None = None
    depths: int | None = Field(None, ge=1, le=MAX_CHAIN)
    final_norm: bool = True  # the target's state is read after it


@dataclass(frozen=True)
class MtpSettings:
    """The shape has the layers of every depth, for their caches; the tensors, of every module."""

    quantize: str
    modules: int
    layers: int  # in each
    depths: int  # depth d has a cache of its own, and runs module d % `modules`


def read(folder: Folder, target: Checkpoint, options: Mapping[str, Any], chain: Chain) -> Draft:
    own, raw = validate(_Options, options, ConfigError, "draft option"), folder.config()
    with naming(folder):
        found = Modules(raw, target.shape)
        if not found.layout:
            raise CheckpointError(
                f"method 'mtp' is for {', '.join(LAYOUTS)}, not {target.shape.architecture}"
            )
        if not found.count:
            raise CheckpointError("it has no MTP modules: num_nextn_predict_layers is 0")
        if not (target.has_drafter or folder.random):
            raise CheckpointError("it has no MTP tensors; they are often dropped when converting")
        family, configure = FAMILIES[target.shape.architecture], found.layout.module_config
        blocks = [family.read_shape(configure(raw, index)) for index in range(found.count)]

    repeated = (own.form or ("repeated" if found.count == 1 else "per_depth")) == "repeated"
    if repeated and own.depths:
        raise ConfigError("draft option depths needs form=per_depth")
    wanted = min(MAX_CHAIN, max(found.count, 0 if chain == "auto" else chain))
    depths = 1 if repeated else own.depths or wanted
    settings = MtpSettings(own.quantize, min(found.count, depths), len(blocks[0].layers), depths)
    tensors = _tensors(folder, found, blocks, settings.modules)
    tensors |= {name: target.tensors[name] for name in _LENT if name in target.tensors}
    shape = _stack([blocks[depth % found.count] for depth in range(depths)])

    form = f"{settings.modules} of {found.count} modules over {depths} depths, each with a cache"
    state = {True: "after its final norm", False: "before its final norm"}
    wiring = {
        "dialect": f"inside the target ({shape.architecture})",
        "form": f"the first of {found.count} modules, repeated" if repeated else form,
        "taps": f"the target's last state, {state[own.final_norm]}",
        "embedding": "the target's",
        "head": "the target's",
    }
    log.info("MTP runs %s", wiring["form"])
    draft = Draft(
        method="mtp",
        checkpoint=Checkpoint(replace(shape, tied_head=target.shape.tied_head), tensors),
        settings=settings,
        taps=(FINAL if own.final_norm else len(target.shape.layers),),
        lookahead=1,
        wiring=wiring,
        rewirings={f"the state {state[not own.final_norm]}": {"final_norm": not own.final_norm}},
    )
    if repeated:
        return draft
    return replace(
        draft, suggested_chain=depths, longest_chain=depths, flat_cost=True, rewrites=depths - 1
    )


def _stack(blocks: Sequence[ModelShape]) -> ModelShape:
    return replace(
        blocks[0],
        layers=tuple(layer for block in blocks for layer in block.layers),
        experts=tuple(experts for block in blocks for experts in block.experts),
        mixers=tuple(mixer for block in blocks for mixer in block.mixers),
    )


def _tensors(
    folder: Folder, found: Modules, blocks: Sequence[ModelShape], used: int
) -> dict[str, StoredTensor]:
    """Those of the first `used` modules, once all have been checked."""
    size, expected = len(blocks[0].layers), _expected(blocks)
    stored = match_tensors(
        folder,
        folder.tensors(),
        {found.stored_name(name, size): dimensions for name, dimensions in expected.items()},
        rename=lambda name: name if found.owns(name) and not name.endswith(_COPIES) else None,
    )
    own = {name: stored[found.stored_name(name, size)] for name in _expected(blocks[:used])}
    return order_rows(_stack(blocks), own)


def _expected(blocks: Sequence[ModelShape]) -> Shapes:
    shape = _stack(blocks)
    whole: Shapes = FAMILIES[shape.architecture].tensors(shape)
    return {name: size for name, size in whole.items() if name.startswith("layers.")} | {
        f"modules.{index}.{part}.weight": (shape.hidden, *[2 * shape.hidden] * (part == "eh_proj"))
        for index in range(len(blocks))
        for part in PARTS
    }
