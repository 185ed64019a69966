"""`--prompts` and `--prompt-column`, which `generate`, `bench` and `check` share."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from dist_specdec.cli.flags import Values
from dist_specdec.cli.openai_batch import OpenAiBatch
from dist_specdec.client.prompts_file import Entry, read_prompts
from dist_specdec.config.plan import Plan

PromptColumn = Annotated[
    str | None, typer.Option(help="The column, or JSON key, that holds the file's prompts.")
]


def read_entries(
    path: Path, column: str | None, params: Values, plan: Callable[[], Plan]
) -> list[Entry]:
    """The prompts of a file in any format.

    Only an OpenAI batch file calls `plan`. Any other's mistakes show before a model is fetched.
    """
    return read_prompts(path, params, column, OpenAiBatch(plan, params))
