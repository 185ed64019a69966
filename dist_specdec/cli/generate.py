"""`dist-specdec generate`: answers to one prompt, or to a file of them."""

import json
import time
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Annotated

import typer

from dist_specdec.cli import summary
from dist_specdec.cli.compare import compare as compare_with_plain
from dist_specdec.cli.console import progress_bar, say
from dist_specdec.cli.flags import Config, Json, Values, flags_of
from dist_specdec.cli.output_file import OutputFile, fingerprints
from dist_specdec.cli.prompts import PromptColumn, read_entries
from dist_specdec.client.batch import as_finished
from dist_specdec.client.prompts_file import Entry
from dist_specdec.client.starting import launch, plan_to_run
from dist_specdec.client.streams import Stream
from dist_specdec.config.options import Options, load_options
from dist_specdec.config.request import Params, Request, make_request
from dist_specdec.driver.interfaces import DriverApi
from dist_specdec.errors import ConfigError, EngineError, RequestError
from dist_specdec.results import Result
from dist_specdec.runtime.selection import torchrun_rank
from dist_specdec.text.prompts import PromptEncoder


@flags_of(Params, "params", "Request", omit=["chain", "tree"])
@flags_of(Options, "engine", "Engine")
def generate(
    engine: Values,
    params: Values,
    prompt: Annotated[str | None, typer.Option(help="One prompt; its answer is streamed.")] = None,
    prompts: Annotated[
        Path | None, typer.Option(help="A file of prompts: text, JSON, CSV, TSV or Parquet.")
    ] = None,
    prompt_column: PromptColumn = None,
    output: Annotated[
        Path | None, typer.Option(help="Write results here as JSON Lines, resuming the file.")
    ] = None,
    compare: Annotated[
        bool, typer.Option("--compare", help="Also decode plainly; check that nothing changed.")
    ] = False,
    as_json: Json = False,
    config: Config = None,
) -> None:
    """Generate text for a prompt or a file of prompts."""
    options = load_options(config, engine)
    if (prompt is None) == (prompts is None):
        raise ConfigError("give either --prompt TEXT or --prompts FILE")
    if prompt_column and not prompts:
        raise ConfigError("--prompt-column needs --prompts FILE")
    make_plan = cache(partial(plan_to_run, options))
    with ExitStack() as stack:
        if torchrun_rank():  # this process only serves, and exits inside
            launch(make_plan(), stack)
        entries = (
            read_entries(prompts, prompt_column, params, make_plan)
            if prompts
            else [Entry(1, make_request(prompt or "", params))]
        )
        plan = make_plan()
        if not prompts:
            PromptEncoder(plan).encode(entries[0].request)  # refuse it before loading anything
        file = None
        todo = dict(enumerate(entries))
        if output:
            expected = fingerprints(plan, (entry.as_written for entry in entries))
            ids = [entry.id for entry in entries]
            file = stack.enter_context(closing(OutputFile(output, expected, ids)))
            todo = {index: entry for index, entry in todo.items() if index not in file.finished}
            if file.finished:
                say(f"{output} already has {len(file.finished)} of {len(entries)} results")
        if not todo and torchrun_rank() is None:  # under torchrun the other ranks are waiting
            return
        summary.announce_replicas(plan)
        with progress_bar("Loading") as progress:
            driver = launch(plan, stack, progress)
        run = _Run(driver, file, as_json=as_json, compares=compare)
        if prompts:
            run.many(todo)
        elif todo:
            run.one(entries[0].request)
        if run.changed and options.exact:
            raise EngineError("speculation changed the output")


@dataclass
class _Run:
    """Runs the command's prompts on a ready engine, and sends the results where the flags say."""

    driver: DriverApi
    file: OutputFile | None
    as_json: bool
    compares: bool
    changed: bool = False  # a comparison has found a difference

    def one(self, request: Request) -> None:
        """Run `--prompt`, and stream its text unless the result goes out as JSON."""
        streams = not (self.as_json or self.file)
        with Stream(partial(self.driver.submit, replace(request, streams=streams))) as stream:
            for delta in stream:
                if streams:
                    print(delta.text, end="\n" if delta.result else "", flush=True)
        assert stream.result
        say(summary.describe(stream.result, sampled=request.params.temperature > 0))
        self._record(request, stream.result)

    def many(self, entries: dict[int, Entry]) -> None:
        """Run `--prompts`, given by index in the file. A refused prompt does not stop the rest."""
        jobs = [(index, entry.request) for index, entry in entries.items()]
        stats = []
        tokens = 0
        refused = 0
        began = time.perf_counter()
        with progress_bar("Generating") as progress:
            # Comparing speeds needs each prompt to run alone.
            for result in as_finished(self.driver, jobs, window=1 if self.compares else None):
                entry = entries[result.index]
                if result.error:
                    if failure := self.driver.status().error:
                        raise EngineError(failure)
                    say(f"{entry.place}: {result.error}")
                    refused += 1
                elif not (self.as_json or self.file):
                    print(f"--- {entry.place}\n{result.text}", flush=True)
                self._record(entry.request, result, entry.id)
                stats.append(result.stats)
                tokens += len(result.token_ids)
                progress(len(stats) / len(jobs))
        rate = "" if self.compares else f", {tokens / (time.perf_counter() - began):.1f} tokens/s"
        say(f"{len(stats) - refused} prompts, {tokens} tokens, {summary.speculation(stats)}{rate}")
        if refused:
            raise RequestError(f"{refused} of {len(jobs)} prompts were refused; the rest are done")

    def _record(self, request: Request, result: Result, prompt_id: object = None) -> None:
        """Compare a result if asked to, then write it as JSON or show its score and trace."""
        record = asdict(result)
        if prompt_id is not None:
            record = {"id": prompt_id} | record
        if self.compares and not result.error:
            comparison = compare_with_plain(self.driver, request, result)
            self.changed |= not comparison.lossless
            record["compare"] = asdict(comparison)
            say(str(comparison))
        if self.file:
            self.file.append(record)
        if self.as_json:
            print(json.dumps(record), flush=True)
        elif not self.file:
            for line in *summary.score_lines(result), *summary.trace_lines(result):
                say(line)
