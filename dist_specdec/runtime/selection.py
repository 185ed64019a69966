"""Which runtime the options and the environment call for."""

import importlib
import os
from contextlib import ExitStack

from dist_specdec.config.options import Options
from dist_specdec.config.plan import Plan
from dist_specdec.drafters.registry import draft_ranks
from dist_specdec.driver.interfaces import DriverApi
from dist_specdec.errors import ConfigError

_MODULES = {"local": "local", "torchrun": "torchrun", "ray": "ray.launch"}


def torchrun_rank() -> int | None:
    return int(os.environ["RANK"]) if "TORCHELASTIC_RUN_ID" in os.environ else None


def settle_runtime(options: Options) -> Options:
    """Fill in the runtime and, under torchrun, a `tp` that uses every process."""
    launched = torchrun_rank() is not None
    runtime = options.runtime or ("torchrun" if launched and not options.address else "ray")
    dedicated = draft_ranks(options) and options.draft_placement == "dedicated"
    tp, draft_tp = options.tp, 1 if options.external else options.draft_tp
    if runtime == "local" and (tp > 1 or dedicated):
        raise ConfigError("the local runtime is one rank: use tp 1 and a colocated draft, or Ray")
    if options.replicas > 1 and runtime != "ray":
        raise ConfigError(f"replicas need the ray runtime, not {runtime}", param="replicas")
    if runtime == "torchrun":
        if not launched:
            raise ConfigError("runtime is torchrun, but torchrun did not start this process")
        world = int(os.environ["WORLD_SIZE"])
        if "tp" not in options.model_fields_set:
            tp = max(1, world - (draft_tp or world // 2) if dedicated else world)
        if (needed := tp + (draft_tp or tp if dedicated else 0)) != world:
            raise ConfigError(f"these options need {needed} ranks, but torchrun started {world}")
    if options.draft_tp and options.draft_tp > tp:
        raise ConfigError(f"draft_tp ({options.draft_tp}) cannot exceed tp ({tp})")
    return options.model_copy(update={"runtime": runtime, "tp": tp})


def check_host(options: Options) -> None:
    """Refuse settled options that need a GPU or a cluster which is not there."""
    if options.runtime == "ray":
        from dist_specdec.runtime.ray.preflight import check_options

        check_options(options)
    elif options.device == "cuda":
        from dist_specdec.rank.loading import choose_device

        choose_device(options.device, int(os.environ.get("LOCAL_RANK", 0)))


def open_driver(plan: Plan, stack: ExitStack) -> DriverApi:
    """Closing `stack` stops everything. Importing late keeps torch and Ray where they belong."""
    name = _MODULES[str(plan.options.runtime)]
    driver: DriverApi = importlib.import_module(f"{__package__}.{name}").open_driver(plan, stack)
    return driver
