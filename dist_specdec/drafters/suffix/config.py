"""The options of suffix drafting, which has no weights and so no `Method`."""

from typing import Any

from pydantic import PositiveInt

from dist_specdec.config.options import Options
from dist_specdec.config.plan import SuffixMatching
from dist_specdec.config.validation import Settings, validate
from dist_specdec.errors import ConfigError

# A fixed chain has no measured odds to go by, so a match must be this long to displace it.
_MATCH_THAT_BEATS_A_DRAFTER = 4


class _Options(Settings):
    min_match: PositiveInt | None = None


def read(options: Options, beside_drafter: bool) -> SuffixMatching | None:
    """The matches that may be proposed, if `method` or `boost` asks for any."""
    if not _wanted(options):
        return None
    given = options.draft_option
    if beside_drafter:
        given = {key: value for key, value in given.items() if key in _Options.model_fields}
    if shortest := validate(_Options, given, ConfigError, "draft option").min_match:
        return SuffixMatching(shortest, shortest)
    return SuffixMatching(1, _MATCH_THAT_BEATS_A_DRAFTER if beside_drafter else 1)


def other_options(options: Options) -> dict[str, Any]:
    """The draft options that are meant for the drafter beside it."""
    taken = _Options.model_fields if _wanted(options) else {}
    return {key: value for key, value in options.draft_option.items() if key not in taken}


def _wanted(options: Options) -> bool:
    return options.method == "suffix" or (options.boost and options.method != "none")
