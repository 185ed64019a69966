"""A file per method, behind the protocol in `base`."""

from collections.abc import Callable

from dist_specdec.cache.kv import KvCache
from dist_specdec.drafters.assistant import Assistant
from dist_specdec.drafters.base import Drafter
from dist_specdec.drafters.dflash import DFlash
from dist_specdec.drafters.eagle3 import Eagle3
from dist_specdec.drafters.external import External
from dist_specdec.drafters.model import ModelDrafter
from dist_specdec.drafters.mtp import load_mtp
from dist_specdec.drafters.pard import Pard
from dist_specdec.layers.shard import Shard
from dist_specdec.spec.plan import Draft

# Each takes its shard, its description, its cache and the target's vocabulary size.
DRAFTERS: dict[str, Callable[[Shard, Draft, KvCache, int], Drafter]] = {
    "assistant": Assistant,
    "dflash": DFlash,
    "eagle": Eagle3,
    "eagle3": Eagle3,
    "external": External,
    "model": ModelDrafter,
    "mtp": load_mtp,
    "pard": Pard,
}
