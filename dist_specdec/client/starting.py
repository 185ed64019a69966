"""Starting an engine, or attaching to one: `start`, `connect`, and the steps that they take."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from dist_specdec.client.engine import Engine
from dist_specdec.config.options import Options, load_options
from dist_specdec.config.plan import Plan
from dist_specdec.driver.interfaces import DriverApi
from dist_specdec.planning.planner import make_plan
from dist_specdec.runtime.selection import check_host, open_driver, settle_runtime

Progress = Callable[[float], None]  # takes the share of the weights that has been read

_PROGRESS_S = 0.1  # between reports


def start(
    target: str | os.PathLike[str] | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Engine:
    """Load an engine, and return a handle on it once it is ready.

    `target` is the model: a folder or a Hugging Face id. `options`, such as `draft` and `tp`, are
    listed in docs/options.md, and override the YAML file `config`. Raises `ConfigError` for options
    or checkpoints that cannot be used, and `EngineError` if the ranks fail to start.

    Under torchrun it returns on rank 0 only. The other ranks serve until rank 0 closes, then exit.
    """
    plan = plan_to_run(load_options(config, {"target": target, **options}))
    with ExitStack() as stack:
        return Engine(launch(plan, stack), stack.pop_all())


def connect(name: str, address: str | None = None) -> Engine:
    """Attach to the engine that `dist-specdec start NAME` left running on a Ray cluster.

    `address` is the cluster's: by default RAY_ADDRESS, or the cluster on this host. Closing the
    handle only detaches. Raises `ConfigError` if there is no such engine, or if it runs another
    release of this package.
    """
    from dist_specdec.runtime.ray.launch import attach

    with ExitStack() as stack:
        return Engine(attach(name, address, stack), stack.pop_all())


def plan_for(options: Options, needs_tokenizer: bool = True) -> Plan:
    """The plan for these options, whether or not this host could run it."""
    return make_plan(settle_runtime(options), needs_tokenizer)


def plan_to_run(options: Options) -> Plan:
    """The plan of an engine that is about to start here.

    The host is checked first, since planning may download the weights.
    """
    settled = settle_runtime(options)
    check_host(settled)
    return make_plan(settled)


def launch(plan: Plan, stack: ExitStack, progress: Progress | None = None) -> DriverApi:
    """Start an engine, and wait until it is ready. Closing `stack` stops it."""
    return await_ready(open_driver(plan, stack), progress)


def await_ready(driver: DriverApi, progress: Progress | None) -> DriverApi:
    """Wait until the driver's ranks have loaded, and return it. Raises what made them fail."""
    while not driver.wait_until_ready(_PROGRESS_S):
        if progress:
            progress(driver.status().loaded)
    return driver
