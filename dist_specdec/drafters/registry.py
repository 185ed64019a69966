"""A file per method, behind the protocol in `base`."""

from collections.abc import Callable

from dist_specdec.cache.kv import KvCache
from dist_specdec.config.plan import Draft
from dist_specdec.drafters.assistant.drafter import Assistant
from dist_specdec.drafters.common.chain import Drafter
from dist_specdec.drafters.dflash.drafter import DFlash
from dist_specdec.drafters.eagle3.drafter import Eagle3
from dist_specdec.drafters.external.drafter import External
from dist_specdec.drafters.model.drafter import ModelDrafter
from dist_specdec.drafters.mtp.drafter import load_mtp
from dist_specdec.drafters.pard.drafter import Pard
from dist_specdec.layers.shard import Shard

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
