"""Planning for a drafter from outside the package, named as `module:Class`."""

import importlib.util
import sys
from dataclasses import dataclass, replace
from typing import Any

from pydantic import BaseModel, Field, StrictInt

from dist_specdec.config.plan import Checkpoint, Draft
from dist_specdec.drafters.common.draft_heads import check_taps
from dist_specdec.drafters.method import DraftSource, Method
from dist_specdec.errors import ConfigError


@dataclass(frozen=True)
class ExternalSettings:
    """Where the user's class is, and the keyword arguments to make it with."""

    module: str
    name: str
    arguments: dict[str, Any]


class _Taps(BaseModel):
    taps: list[StrictInt] = Field([], max_length=1024)


def read(source: DraftSource) -> Draft[ExternalSettings]:
    """Check the class's name. It is imported on its rank only, since it may need torch."""
    options, target = source.options, source.target
    module, _, name = options.method.partition(":")
    if not all(part.isidentifier() for part in (*module.split("."), name)):
        raise ConfigError(f"method {options.method!r} is not of the form module:Class")
    top = module.partition(".")[0]  # `find_spec` raises for a script's `__main__`
    if not (options.address or top in sys.modules or importlib.util.find_spec(top)):
        raise ConfigError(f"method {options.method!r}: no such module is on the Python path")
    taps = source.parse_options(_Taps).taps
    check_taps(taps, target.shape)
    arguments = {key: value for key, value in source.draft_options.items() if key != "taps"}
    if options.draft:
        arguments["draft"] = options.draft
    return Draft(
        method="external",
        checkpoint=Checkpoint(replace(target.shape, layers=(), mixers=(), mamba=None), {}, {}),
        settings=ExternalSettings(module, name, arguments),
        gives_choices=False,
        taps=tuple(taps),
        lookahead=1,
        keeps_drafts=not taps,
        needs_every_tap=bool(taps),
        wiring={"class": options.method},
    )


METHOD = Method(
    name="external",
    read=read,
    drafter="dist_specdec.drafters.external.drafter:External",
)
