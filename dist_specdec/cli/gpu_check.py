"""`dist-specdec gpu-check`: a self-test of the GPU code."""

import os
from pathlib import Path
from typing import Annotated

import typer

from dist_specdec.cli.console import say
from dist_specdec.errors import ConfigError

_REPORT = Path("gpu-check.json")


def gpu_check(
    timing: Annotated[bool, typer.Option(help="Also time gemma4-31B's shape.")] = True,
    report: Annotated[Path, typer.Option(help="Write the JSON report here.")] = _REPORT,
) -> None:
    """Check the kernels, graphs and collectives on this machine's GPUs. Needs no network."""
    _refuse_unwritable(report)
    import torch

    if not torch.cuda.is_available():
        raise ConfigError("gpu-check needs a CUDA GPU, and torch sees none")
    from dist_specdec.tools.gpu_check.parts import all_parts
    from dist_specdec.tools.gpu_check.run import run_parts

    if not run_parts(all_parts(torch.cuda.device_count(), timing), "cuda", report, say):
        raise typer.Exit(1)


def _refuse_unwritable(path: Path) -> None:
    """Try the path, and leave it as it was: a machine without a GPU gets no report."""
    existed = os.path.lexists(path)
    try:
        path.open("a").close()
    except OSError as error:
        raise ConfigError(
            f"cannot write {path}: {error.strerror}; name another file with --report"
        ) from None
    if not existed:
        path.unlink()
