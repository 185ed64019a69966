"""`dist-specdec check`."""

import json
import logging
import shlex
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path
from typing import Annotated

import typer
from pydantic import ByteSize
from rich import box
from rich.console import Console
from rich.table import Table

from dist_specdec.cli.console import progress_bar
from dist_specdec.cli.flags import Config, Json, Values, flags_of
from dist_specdec.cli.prompts import PromptColumn, read_entries
from dist_specdec.client.starting import launch, plan_to_run
from dist_specdec.config.options import Options, load_options
from dist_specdec.config.plan import Plan
from dist_specdec.config.request import Params, make_request
from dist_specdec.drafters.registry import draft_ranks
from dist_specdec.drafters.suffix import config as suffix
from dist_specdec.errors import ConfigError, RequestError
from dist_specdec.text.prompts import PromptEncoder
from dist_specdec.tools.bench.sweep import spread
from dist_specdec.tools.check.diagnosis import Findings, diagnose
from dist_specdec.tools.check.probing import PROMPTS, probe

FORMAT = 1
# Request parameters that get no flag here, or one of this command's own.
_UNUSED = ["chain", "logprobs", "max_tokens", "prompt_logprobs", "trace", "tree"]


@flags_of(Params, "params", "Request", omit=_UNUSED)
@flags_of(Options, "engine", "Engine", omit=["boost", "tree"])
def check(
    engine: Values,
    params: Values,
    prompts: Annotated[Path | None, typer.Option(help="In place of the built-in ones.")] = None,
    prompt_column: PromptColumn = None,
    num_prompts: Annotated[int, typer.Option(min=1, help="Taken across categories.")] = 16,
    max_tokens: Annotated[int, typer.Option(min=3, help="To generate for each prompt.")] = 96,
    max_context: Annotated[
        int, typer.Option(min=0, help="Also ask after longer histories, up to this many tokens.")
    ] = 2048,
    as_json: Json = False,
    config: Config = None,
) -> None:
    """Say how a drafter was read, measure its acceptance, and try the usual miswirings."""
    options = load_options(config, engine)
    params = params | {"max_tokens": max_tokens}
    make_plans = cache(partial(_plans, options))
    if prompts:
        entries = read_entries(prompts, prompt_column, params, lambda: make_plans()[0])
        requests = [(f"{prompts}, {e.place}", e.request) for e in spread(entries, num_prompts)]
    elif prompt_column:
        raise ConfigError("--prompt-column needs --prompts FILE")
    else:
        built_in = PROMPTS[:num_prompts]
        requests = [("a built-in prompt", make_request(text, params)) for text in built_in]
    plans = make_plans()
    draft = plans[0].draft
    assert draft
    encoder = PromptEncoder(plans[0])
    for place, request in requests:
        try:
            encoder.encode(request)
            if not request.params.max_tokens:
                raise RequestError("max_tokens is 0, so nothing would be drafted")
        except RequestError as error:
            raise ConfigError(f"{place}: {error}") from None
    chain = draft.suggested_chain if options.chain == "auto" else options.chain
    wiring = {"method": draft.method, **draft.wiring, "placement": _placement(plans[0])}

    with ExitStack() as stack:
        with progress_bar("Loading") as progress:
            driver = launch(replace(plans[0], alternatives=tuple(plans[1:])), stack, progress)
        with progress_bar("Measuring") as progress:
            asked = [request for _, request in requests]
            probes = probe(driver, asked, len(plans), chain, max_context, progress)
    findings = diagnose(probes, draft.rewirings)
    if as_json:
        summary = {"format": FORMAT, "passed": findings.passed, "verdict": _verdict(findings)}
        print(json.dumps(summary | {"wiring": wiring, "chain": chain} | asdict(findings), indent=1))
    else:
        _print(wiring, findings)
    raise typer.Exit(0 if findings.passed else 1)


def _plans(options: Options) -> list[Plan]:
    """A plan for the drafter as configured, then one for each rewiring; none with suffix drafts."""
    if not draft_ranks(options) or options.chain == 0:
        raise ConfigError(
            "there is nothing to check: set --draft or --method mtp, and a chain other than 0"
        )
    kept = suffix.other_options(options)
    options = options.model_copy(update={"boost": False, "draft_option": kept})
    draft = plan_to_run(options).draft
    assert draft
    if draft.checkpoint.shape.encoder:
        raise ConfigError("check is not implemented for encoder-decoder models; use bench")
    changes = [{}, *draft.rewirings.values()]
    memory = options.kv_cache_memory
    share = {"kv_cache_memory": memory and ByteSize(memory // len(changes))}
    logging.disable(logging.INFO)  # how it was read has been said, and the rewirings would confuse
    try:
        return [
            replace(
                plan_to_run(options.model_copy(update={"draft_option": kept | each} | share)),
                teacher_forcing=True,
            )
            for each in changes
        ]
    finally:
        logging.disable(logging.NOTSET)


def _placement(plan: Plan) -> str:
    def ranks(members: range) -> str:
        return f"ranks {members[0]} to {members[-1]}" if members[1:] else f"rank {members[0]}"

    return f"target on {ranks(plan.placement.target)}, draft on {ranks(plan.placement.draft)}"


def _flags(options: Values) -> str:
    pairs = (f"{key}={json.dumps(value, separators=(',', ':'))}" for key, value in options.items())
    return " ".join(f"--draft-option {shlex.quote(pair)}" for pair in pairs)


def _verdict(findings: Findings) -> list[str]:
    """The findings, in sentences."""
    lines = []
    first = findings.depths[0]
    if fix := findings.fix:
        lines.append(
            f"FAILED: with {fix.description}, the drafter gives the target's tokens {fix.gain:.3f} "
            f"nats more each. Add {_flags(fix.options)} and check again."
        )
    if findings.near_nothing:
        lines.append(
            f"FAILED: only {first.accepted} of {first.reached} first drafts were accepted."
            + ("" if fix else " Was this drafter trained for this target, and on text like this?")
        )
    if findings.passed:
        tried = ", and no other wiring is clearly better" if findings.wirings else ""
        lines.append(f"Passed: {findings.tokens_per_round:.2f} tokens a round{tried}.")
        lines += [
            f"Warning: with {each.description} it may be better; raise --max-tokens to be sure."
            for each in findings.wirings
            if each.suspect
        ]
    if findings.collapses_from:
        lines.append(
            f"Warning: acceptance collapses from a context of {findings.collapses_from} tokens. "
            "The drafter may have been trained on shorter text."
        )
    return lines


def _print(wiring: dict[str, str], findings: Findings) -> None:
    console = Console(markup=False, emoji=False, highlight=False, width=200)

    def table(heads: str, lines: list[list[object]]) -> None:
        shown = Table(*heads.split(", "), box=box.MARKDOWN)
        for line in lines:
            shown.add_row(*(f"{v:.3f}" if isinstance(v, float) else str(v) for v in line))
        if lines:
            console.print(shown)

    for key, value in wiring.items():
        print(f"{key:>{max(map(len, wiring))}}: {value}")
    table(
        "depth, reached, accepted, rate",
        [
            [d.depth, d.reached, d.accepted, d.accepted / d.reached if d.reached else "-"]
            for d in findings.depths
        ],
    )
    table(
        "context, rounds, first draft accepted, tokens a round",
        [[f"{s.first}-{s.last}", s.rounds, s.rate, s.tokens_per_round] for s in findings.contexts],
    )
    table(
        "wiring, top-1, log-probability, gain, p, selected by",
        [
            [w.description, w.top_1, w.logprob, f"{w.gain:+.3f}", w.p_value, _flags(w.options)]
            if w.options
            else [w.description, w.top_1, w.logprob]
            for w in findings.wirings
        ],
    )
    print("\n".join(_verdict(findings)))
