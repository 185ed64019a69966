"""`dist-specdec gpu-check`: a self-test of the GPU code."""

from typing import Annotated

import typer

from dist_specdec.errors import ConfigError


def gpu_check(
    timing: Annotated[bool, typer.Option(help="Also time gemma4-31B's shape.")] = True,
) -> None:
    """Check the kernels, graphs and collectives on this machine's GPUs. Needs no network."""
    import torch

    if not torch.cuda.is_available():
        raise ConfigError("gpu-check needs a CUDA GPU, and torch sees none")
    from dist_specdec.tools.gpu_check.run import check_gpus

    if not check_gpus(timing):
        raise typer.Exit(1)
