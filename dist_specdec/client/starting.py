"""Getting a handle."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from dist_specdec.client.engine import Engine
from dist_specdec.config.options import Options, load_options
from dist_specdec.config.plan import Plan
from dist_specdec.driver.loop import DriverApi
from dist_specdec.planning.planner import make_plan
from dist_specdec.runtime.selection import check_host, open_driver, settle_runtime

Progress = Callable[[float], None]


def start(
    target: str | os.PathLike[str] | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Engine:
    """Load an engine and return once it is ready. Options override the YAML file `config`."""
    plan = plan_to_run(load_options(config, {"target": target, **options}))
    with ExitStack() as stack:
        return Engine(launch(plan, stack), stack.pop_all())


def connect(name: str, address: str | None = None) -> Engine:
    """Attach to the engine that `dist-specdec start NAME` left running on a Ray cluster."""
    from dist_specdec.runtime.ray.launch import attach

    with ExitStack() as stack:
        return Engine(attach(name, address, stack), stack.pop_all())


def plan_for(options: Options, needs_tokenizer: bool = True) -> Plan:
    return make_plan(settle_runtime(options), needs_tokenizer)


def plan_to_run(options: Options) -> Plan:
    """The plan of an engine that is about to start here.

    The host is checked first, since planning may download the weights.
    """
    settled = settle_runtime(options)
    check_host(settled)
    return make_plan(settled)


def launch(plan: Plan, stack: ExitStack, progress: Progress | None = None) -> DriverApi:
    return await_ready(open_driver(plan, stack), progress)


def await_ready(driver: DriverApi, progress: Progress | None) -> DriverApi:
    while not driver.wait_until_ready(0.1):
        if progress:
            progress(driver.status().loaded)
    return driver
