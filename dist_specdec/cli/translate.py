"""`dist-specdec translate`: live translation of standard input."""

import io
import json
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import asdict
from itertools import chain
from typing import Annotated

import typer

from dist_specdec.cli.console import progress_bar, say
from dist_specdec.cli.flags import Config, Json, Values, flags_of
from dist_specdec.client.live import LiveSession, check_live
from dist_specdec.client.starting import launch, plan_to_run
from dist_specdec.config.options import Options, load_options
from dist_specdec.config.request import CONSTRAINTS, Params, make_request
from dist_specdec.errors import RequestError
from dist_specdec.results import Translation
from dist_specdec.runtime.selection import torchrun_rank
from dist_specdec.text.prompts import PromptEncoder

# Request parameters that get no flag here.
_UNUSED = [
    *CONSTRAINTS,
    *("chain", "chat_template_kwargs", "logprobs", "prompt_logprobs", "raw", "trace", "tree"),
]


@flags_of(Params, "params", "Request", omit=_UNUSED)
@flags_of(Options, "engine", "Engine")
def translate(
    engine: Values,
    params: Values,
    prefix: Annotated[
        str, typer.Option(help="Put before each line, such as 'translate English to German: '.")
    ] = "",
    as_json: Json = False,
    config: Config = None,
) -> None:
    """Translate standard input live. A line is the sentence so far; a blank line ends it."""
    plan = plan_to_run(load_options(config, engine))
    check_live(plan)
    with ExitStack() as stack:
        if torchrun_rank():  # this process only serves, and exits inside
            launch(plan, stack)
        if sys.stdin is None:
            raise RequestError("standard input is closed; send it the text to translate")
        PromptEncoder(plan).encode(make_request(prefix + "a", params))  # refuse before loading
        with progress_bar("Loading") as progress:
            session = LiveSession(launch(plan, stack, progress), prefix, params)
        if isinstance(sys.stdin, io.TextIOWrapper):  # so that a bad byte spoils only its own line
            sys.stdin.reconfigure(errors="surrogateescape")
        if refused := _follow(session, sys.stdin, as_json):
            raise RequestError(f"{refused} of the lines could not be translated; the rest are done")


def _follow(session: LiveSession, lines: Iterable[str], as_json: bool) -> int:
    """Translate and print each line as it comes. Returns how many lines were refused."""
    sentence = 0
    refused = 0
    last: tuple[str, Translation] | None = None  # the open sentence's source and translation

    def show(source: str, update: Translation, final: bool) -> None:
        stable = update.text if final else update.stable
        if as_json:
            record = {
                "sentence": sentence,
                "source": source,
                "text": update.text,
                "stable": stable,
                "final": final,
                "finish_reason": update.result.finish_reason,
                "stats": None if final else asdict(update.result.stats),
            }
            line = json.dumps(record)
        elif final:
            line = update.text
        else:
            unstable = update.text[len(stable) :].lstrip()
            line = f"{stable} [{unstable}]".lstrip()
        print(line, flush=True)

    for number, line in enumerate(chain(lines, [""]), 1):
        if source := line.strip():
            try:
                last = source, session.update(source)
            except RequestError as error:
                say(f"line {number}: {error}")
                refused += 1
            else:
                show(*last, final=False)
        elif last:
            show(*last, final=True)
            session.reset()
            sentence += 1
            last = None
    return refused
