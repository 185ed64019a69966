"""Reading the multi-token prediction modules that lie inside the target's checkpoint."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from pydantic import Field

from dist_specdec.checkpoint.folder import Folder
from dist_specdec.checkpoint.matching import match_tensors
from dist_specdec.config.options import MAX_CHAIN
from dist_specdec.config.plan import FINAL, Checkpoint, Draft
from dist_specdec.config.shapes import ModelShape
from dist_specdec.config.tensors import (
    EMBEDDING,
    OUTPUT_HEAD,
    Manifest,
    StoredTensor,
    replicated,
    vector,
)
from dist_specdec.drafters.method import DraftOptions, DraftSource, Method
from dist_specdec.errors import CheckpointError, ConfigError
from dist_specdec.models.common.mtp import PARTS, MtpModules
from dist_specdec.models.registry import FAMILIES

log = logging.getLogger(__name__)

_COPIES = (".embed_tokens.weight", ".shared_head.head.weight")  # of the target's own


class _Options(DraftOptions):
    form: Literal["repeated", "per_depth"] | None = None
    depths: int | None = Field(None, ge=1, le=MAX_CHAIN)
    final_norm: bool = True  # the target's state is read after it


@dataclass(frozen=True)
class MtpSettings:
    """How the MTP modules are run.

    The draft's shape has the layers of every depth, for their caches. Its tensors are by module.
    """

    modules: int
    layers: int  # in each
    depths: int  # depth d has a cache of its own, and runs module d % `modules`


def read(source: DraftSource) -> Draft[MtpSettings]:
    folder, target = source.folder, source.target
    options = source.parse_options(_Options)
    raw = folder.config()
    family = FAMILIES[target.shape.architecture]
    with folder.named_in_errors():
        found = MtpModules(family.mtp, raw, target.shape)
        if not found.layout:
            able = [name for name, other in FAMILIES.items() if other.mtp]
            raise CheckpointError(
                f"method 'mtp' is for {', '.join(able)}, not {target.shape.architecture}"
            )
        if not found.count:
            raise CheckpointError("it has no MTP modules: num_nextn_predict_layers is 0")
        if not (target.has_drafter or folder.random):
            raise CheckpointError("it has no MTP tensors; they are often dropped when converting")
        configure = found.layout.module_config
        blocks = [family.read_shape(configure(raw, index)) for index in range(found.count)]

    repeated = (options.form or ("repeated" if found.count == 1 else "per_depth")) == "repeated"
    if repeated and options.depths:
        raise ConfigError("draft option depths needs form=per_depth")
    chain = source.options.chain
    wanted = min(MAX_CHAIN, max(found.count, 0 if chain == "auto" else chain))
    depths = 1 if repeated else options.depths or wanted
    settings = MtpSettings(min(found.count, depths), len(blocks[0].layers), depths)
    tensors = _tensors(folder, found, blocks, settings.modules)
    manifest = _manifest(blocks[: settings.modules])
    for name in (EMBEDDING, OUTPUT_HEAD):
        if name in target.tensors:
            tensors[name], manifest[name] = target.tensors[name], target.manifest[name]
    shape = _stack([blocks[depth % found.count] for depth in range(depths)])

    form = f"{settings.modules} of {found.count} modules over {depths} depths, each with a cache"
    state = {True: "after its final norm", False: "before its final norm"}
    wiring = {
        "dialect": f"inside the target ({shape.architecture})",
        "form": f"the first of {found.count} modules, repeated" if repeated else form,
        "taps": f"the target's last state, {state[options.final_norm]}",
        "embedding": "the target's",
        "head": "the target's",
    }
    log.info("MTP runs %s", wiring["form"])
    draft = Draft(
        method="mtp",
        checkpoint=Checkpoint(replace(shape, tied_head=target.shape.tied_head), tensors, manifest),
        settings=settings,
        quantize=options.quantizes,
        taps=(FINAL if options.final_norm else len(target.shape.layers),),
        lookahead=1,
        wiring=wiring,
        rewirings={
            f"the state {state[not options.final_norm]}": {"final_norm": not options.final_norm}
        },
    )
    if repeated:
        return draft
    return replace(
        draft,
        gives_choices=False,
        suggested_chain=depths,
        longest_chain=depths,
        flat_cost=True,
        rewrites=depths - 1,
    )


def _stack(blocks: Sequence[ModelShape]) -> ModelShape:
    """One shape with the layers of all these modules."""
    return replace(
        blocks[0],
        layers=tuple(layer for block in blocks for layer in block.layers),
        experts=tuple(experts for block in blocks for experts in block.experts),
        mixers=tuple(mixer for block in blocks for mixer in block.mixers),
    )


def _tensors(
    folder: Folder, found: MtpModules, blocks: Sequence[ModelShape], used: int
) -> dict[str, StoredTensor]:
    """The tensors of the first `used` modules, once those of all have been checked."""
    size, expected = len(blocks[0].layers), _manifest(blocks)
    stored = match_tensors(
        folder,
        folder.tensors(),
        {found.stored_name(name, size): spec for name, spec in expected.items()},
        rename=lambda name: name if found.owns(name) and not name.endswith(_COPIES) else None,
    )
    return {name: stored[found.stored_name(name, size)] for name in _manifest(blocks[:used])}


def _manifest(blocks: Sequence[ModelShape]) -> Manifest:
    """The tensors of these modules: their layers as the target's family has them, and `PARTS`."""
    shape = _stack(blocks)
    whole = FAMILIES[shape.architecture].manifest(shape)
    manifest = {name: spec for name, spec in whole.items() if name.startswith("layers.")}
    mix = replicated(shape.hidden, 2 * shape.hidden)  # whole, since a pass cannot slice its inputs
    for index in range(len(blocks)):
        for part in PARTS:
            spec = mix if part == "eh_proj" else vector(shape.hidden)
            manifest[f"modules.{index}.{part}.weight"] = spec
    return manifest


METHOD = Method(
    name="mtp",
    read=read,
    drafter="dist_specdec.drafters.mtp.drafter:load_mtp",
)
