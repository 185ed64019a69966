"""`dist-specdec bench`."""

import importlib.util
import json
import os
import platform
import socket
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path
from typing import Annotated

import typer
from pydantic import ByteSize

from dist_specdec.cli.console import progress_bar, say
from dist_specdec.cli.flags import Config, Json, Values, flags_of
from dist_specdec.cli.prompts import PromptColumn, read_entries
from dist_specdec.client.starting import launch, plan_to_run
from dist_specdec.config.options import MAX_CHAIN, Options, load_options
from dist_specdec.config.plan import Plan
from dist_specdec.config.request import Params, make_params
from dist_specdec.drafters.registry import draft_ranks
from dist_specdec.errors import ConfigError, RequestError
from dist_specdec.results import RankInfo
from dist_specdec.text.prompts import PromptEncoder
from dist_specdec.tools.bench import display, report
from dist_specdec.tools.bench.sweep import PLAIN, Arm, spread, sweep
from dist_specdec.tools.bench.winner import Winner, find_winners

_PLOT_TYPES = (".png", ".svg", ".pdf")


@flags_of(Params, "params", "Request", omit=["chain", "prompt_logprobs", "tree", "trace"])
@flags_of(Options, "engine", "Engine", omit=["chain", "draft", "prefix_cache"])
def bench(
    engine: Values,
    params: Values,
    prompts: Annotated[Path, typer.Option(help="A prompts file; Spec-Bench's works.")],
    prompt_column: PromptColumn = None,
    draft: Annotated[list[str] | None, typer.Option(help="A drafter; repeat for more.")] = None,
    chain: Annotated[str, typer.Option(help="Chain lengths, with commas.")] = "3,auto",
    concurrency: Annotated[str, typer.Option(help="Requests at once, with commas.")] = "1",
    num_prompts: Annotated[int, typer.Option(min=1, help="Taken across categories.")] = 13,
    repeats: Annotated[int, typer.Option(min=1, help="Runs of each prompt.")] = 1,
    output: Annotated[Path | None, typer.Option(help="Write the JSON report here.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw a .png, .svg or .pdf here.")] = None,
    as_json: Json = False,
    config: Config = None,
) -> None:
    """Time drafters and chain lengths against plain decoding, on one load of the target."""
    options = load_options(config, {**engine, "draft": draft[0] if draft else None})
    chains = dict.fromkeys(make_params({"chain": c.strip()}).chain for c in chain.split(","))
    sizes = _concurrencies(concurrency, options)
    _check_destinations(output, plot)
    drafters = _drafters(options, draft)
    make_plans = cache(partial(_plans, list(drafters.values())))
    entries = read_entries(prompts, prompt_column, params, lambda: make_plans()[0])
    entries = spread(entries, num_prompts)
    plans = make_plans()
    encoder = PromptEncoder(min(plans, key=lambda plan: plan.max_seq_len))
    for entry in entries:
        try:
            encoder.encode(entry.request)
            if not entry.request.params.max_tokens:
                raise RequestError("max_tokens is 0, so there would be no decoding to time")
        except RequestError as error:
            raise ConfigError(f"{prompts}, {entry.place}: {error}") from None
    arms = [PLAIN]
    for index, (name, plan) in enumerate(zip(drafters, plans, strict=True)):
        longest = plan.draft.longest_chain if plan.draft else MAX_CHAIN
        lengths = dict.fromkeys(c if c == "auto" else min(c, longest) for c in chains if c)
        arms += [Arm(name, length, index) for length in lengths if plan.speculates]

    with ExitStack() as stack:
        with progress_bar("Loading") as progress:
            driver = launch(replace(plans[0], alternatives=tuple(plans[1:])), stack, progress)
        ranks = [rank for rank in driver.status().ranks if "target" in rank.role]
        with progress_bar("Measuring") as progress:
            trials = list(sweep(driver, entries, arms, sizes, repeats, progress))
    rows = report.summarise(trials, sum(rank.weight_bytes for rank in ranks))
    real_drafts = options.load_format != "random"  # random ones are rejected, whatever the drafter
    winners = find_winners(trials, list(drafters.values())) if real_drafts else []
    ceiling = _ceiling(ranks)
    document = {
        "format": report.FORMAT,
        "machine": {"platform": platform.platform(), "cpus": os.cpu_count(), "gb_per_s": ceiling},
        "options": plans[0].options.model_dump(exclude={"draft", "chain"}),
        "params": params,
        "ranks": [asdict(rank) for rank in ranks],
        "rows": [asdict(row) for row in rows],
        "winners": [winner.as_json() for winner in winners],
        "trials": report.raw_trials(trials),
    }
    text = json.dumps(document, indent=1, default=str)
    with ExitStack() as destinations:  # each gets the results, whichever of the others fails
        if plot:
            destinations.callback(_save, plot, partial(_plot, rows, winners, options))
        if output:
            destinations.callback(_save, output, lambda path: path.write_text(text + "\n"))
        if as_json:
            print(text)
        else:
            display.print_tables(rows, options.tree, ceiling)
            display.print_winners(winners, rows, options.tree)


def _plot(rows: list[report.Row], winners: list[Winner], options: Options, path: Path) -> None:
    from dist_specdec.tools.bench.plot import draw  # loads matplotlib

    draw(rows, winners, options.target, options.tree).savefig(path)


def _save(path: Path, write: Callable[[Path], object]) -> None:
    try:
        write(path)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None


def _drafters(options: Options, drafts: list[str] | None) -> dict[str, Options]:
    """Each drafter's options, by name. With `boost`, every one runs both with it and without."""
    plain = {key: value for key, value in options.draft_option.items() if key != "min_match"}
    found: dict[str, Values] = {}
    sources: list[str | None] = [*drafts] if drafts else [options.draft]
    for draft in sources:
        name = draft or (options.method if draft_ranks(options) else "suffix")
        found[name] = {"draft": draft}
        if options.boost and draft_ranks(options):
            found[name] |= {"boost": False, "draft_option": plain}
            found[f"{name}+boost"] = {"draft": draft}
    return {name: options.model_copy(update=changes) for name, changes in found.items()}


def _plans(variants: list[Options]) -> list[Plan]:
    """A plan for each drafter, with no prefix cache. They share the KV memory, if that is given."""
    memory = variants[0].kv_cache_memory
    share = memory and ByteSize(memory // len(variants))
    changes = {"kv_cache_memory": share, "prefix_cache": False}
    return [plan_to_run(options.model_copy(update=changes)) for options in variants]


def _concurrencies(text: str, options: Options) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and 1 <= int(part) <= options.max_batch for part in parts):
        raise ConfigError(
            f"--concurrency takes numbers from 1 to max_batch ({options.max_batch}), not {text!r}"
        )
    return list(dict.fromkeys(map(int, parts)))


def _check_destinations(output: Path | None, plot: Path | None) -> None:
    """Refuse files that cannot be written now, not after the measuring."""
    for path in filter(None, (output, plot)):
        if os.path.isdir(path) or not os.access(
            path if os.path.exists(path) else path.parent, os.W_OK
        ):
            raise ConfigError(f"cannot write {path}")
    if plot and plot.suffix.lower() not in _PLOT_TYPES:
        raise ConfigError(f"--plot must end in one of {', '.join(_PLOT_TYPES)}")
    if plot and not importlib.util.find_spec("matplotlib"):
        raise ConfigError("--plot needs matplotlib; install this package's `plot` extra")


def _ceiling(ranks: list[RankInfo]) -> float | None:
    """The memory bandwidth of all the target's ranks together, if they ran on this host."""
    from dist_specdec.tools.bench.bandwidth import measure_ceiling  # loads torch

    if any(rank.host != socket.gethostname() for rank in ranks):
        return None
    threads = min(sum(rank.threads for rank in ranks), os.cpu_count() or 1)
    try:
        each = measure_ceiling(ranks[0].device, threads)
    except (RuntimeError, AssertionError, OSError) as error:  # not worth losing the report for
        say(f"The bandwidth ceiling could not be measured: {error}")
        return None
    return each if ranks[0].device == "cpu" else each * len(ranks)
