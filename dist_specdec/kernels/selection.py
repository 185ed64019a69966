"""Choosing a backend for a model."""

import logging
import os
import shutil
import sysconfig
from pathlib import Path

import torch

from dist_specdec.config.options import Options
from dist_specdec.config.shapes import ModelShape
from dist_specdec.errors import ConfigError
from dist_specdec.folders import is_writable, writable_cache
from dist_specdec.kernels.interface import Kernels
from dist_specdec.kernels.native.backend import NativeKernels
from dist_specdec.kernels.native.build import Unavailable, load_library
from dist_specdec.kernels.native.latent import check_latent
from dist_specdec.kernels.torch_backend import TorchKernels

log = logging.getLogger(__name__)


def preferred_backend(options: Options, device: torch.device) -> str:
    """The backend that `options.kernels` names; for "auto", native on a CPU and Triton on a GPU."""
    if options.kernels != "auto":
        return options.kernels
    return {"cpu": "native", "cuda": "triton"}.get(device.type, "torch")


def choose_kernels(
    options: Options, shape: ModelShape, device: torch.device, dtype: torch.dtype
) -> Kernels:
    """The `preferred_backend`, set up for a model.

    If that one cannot run here, "auto" warns and falls back to torch, and a name is a ConfigError.
    """
    preferred = preferred_backend(options, device)
    if preferred == "native":
        try:
            if device.type != "cpu":
                raise Unavailable("they run on CPUs only")
            if any(layer.head_dim % 16 or layer.head_dim > 512 for layer in shape.layers):
                raise Unavailable("they need head sizes that are multiples of 16, up to 512")
            for layer in shape.layers:
                if layer.latent:
                    check_latent(layer.latent)
            return NativeKernels(dtype, load_library())
        except Unavailable as reason:
            if options.kernels == "native":
                raise ConfigError(f"the native kernels cannot be used: {reason}") from None
            log.warning("Using the slower torch kernels, not the native ones: %s", reason)
    if preferred == "triton":
        try:
            return _triton_kernels(shape, device, dtype, options.exact)
        except Unavailable as reason:
            if options.kernels == "triton":
                raise ConfigError(f"the Triton kernels cannot be used: {reason}") from None
            log.warning("Using the slower torch kernels, not the Triton ones: %s", reason)
    return TorchKernels(device, dtype, options.exact)


def _triton_kernels(
    shape: ModelShape, device: torch.device, dtype: torch.dtype, exact: bool
) -> Kernels:
    """The Triton backend, or `Unavailable` with what this model or machine lacks."""
    if any(layer.head_dim > 512 for layer in shape.layers):
        raise Unavailable("they need head sizes up to 512")
    if any(layer.latent and layer.latent.rank > 512 for layer in shape.layers):
        raise Unavailable("they need a kv_lora_rank of up to 512")
    try:
        from dist_specdec.kernels.triton.backend import INTERPRETED, TritonKernels
    except ImportError as error:
        raise Unavailable(f"Triton cannot be imported ({error}); install triton") from None
    if device.type == "cpu" and not INTERPRETED:
        raise Unavailable("they need a GPU, or TRITON_INTERPRET=1 to run very slowly on a CPU")
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        if major < 8:
            raise Unavailable(f"they need a GPU of sm_80 or newer, and this is sm_{major}{minor}")
        # Triton builds a small Python extension in order to launch kernels.
        compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
        if not any(map(shutil.which, compilers)):
            raise Unavailable(f"Triton needs a C compiler; install {compilers[0]} or set CC")
        headers = sysconfig.get_path("include", "posix_prefix")
        if not Path(headers, "Python.h").exists():
            raise Unavailable("Triton needs Python's C headers; install python3-dev")
        _provide_triton_cache()
    return TritonKernels(device, dtype, exact)


def _provide_triton_cache() -> None:
    """Point Triton at the package's cache if it could not write its own, under `~/.triton`."""
    chosen = "TRITON_CACHE_DIR" in os.environ or "TRITON_HOME" in os.environ
    if not (chosen or is_writable(os.path.expanduser("~/.triton/cache"))):
        try:
            os.environ["TRITON_CACHE_DIR"] = str(writable_cache() / "triton")
        except OSError as error:
            raise Unavailable(f"Triton needs a cache: {error}") from None
