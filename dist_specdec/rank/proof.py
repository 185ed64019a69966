"""What a rank reports so that the driver can tell whether it computes as its predecessors did."""

import ctypes
import functools
import platform
import zlib
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import numpy as np
import torch

from dist_specdec.checkpoint.checksums import Checksums
from dist_specdec.config.plan import Plan
from dist_specdec.kernels.native.build import load_library
from dist_specdec.kernels.native.calls import Caller
from dist_specdec.results import RankInfo

_AVX2_LANES = 8
_LIBM_PROBES = 4096  # two versions of a function that differ do so in one value of a few hundred


def with_proof(info: RankInfo, plan: Plan, checksums: Checksums) -> RankInfo:
    """`info`, with the arithmetic of the rank and the checksums of `plan`'s weights on it."""
    if info.rank in plan.placement.target:
        arithmetic = describe_arithmetic(plan, info.kernels, torch.device(info.device))
        info = replace(info, arithmetic=arithmetic, checksum=checksums.of_target(plan.target))
    if info.rank in plan.placement.draft:
        drafts = [variant.draft.checkpoint for variant in plan.variants if variant.draft]
        info = replace(info, draft_checksum=checksums.of_replicated(drafts))
    return info


def describe_arithmetic(plan: Plan, kernels: str, device: torch.device) -> str:
    """All that may change the target's bits on these kernels, and as little else as is known."""
    facts = []
    if kernels == "native":
        facts += [_instruction_set(plan.dtype), f"libm {_libm_checksum()}"]
    if device.type == "cuda":
        facts.append(torch.cuda.get_device_name(device))
    if kernels == "triton":
        facts.append(f"triton {metadata.version('triton')}")
    if kernels != "native" or _computes_with_torch(plan):
        facts.append(f"torch {torch.__version__}")
        if device.type == "cpu":
            facts.append(f"ATen for {torch.backends.cpu.get_cpu_capability()}")
    if kernels == "torch" and device.type == "cpu":  # a BLAS picks its order of sums by processor
        facts.append(_processor())
    return ", ".join(facts)


def _instruction_set(dtype: str) -> str:
    """Which build of the native kernels this is, among those that round differently.

    Norms and attention sum by lane, and the bf16 dot product flushes subnormals. How weights are
    packed and what the compiler tunes for change no bit, so all AVX2 processors are alike.
    """
    call = Caller(load_library())
    if call.constant("vector_lanes") == _AVX2_LANES:
        return "AVX2"
    multiplies_pairs = dtype == "bfloat16" and call.constant("staged_words_a_pair") == 1
    return "AVX-512 with BF16" if multiplies_pairs else "AVX-512"


@functools.cache
def _libm_checksum() -> str:
    """A checksum of values of the C library's functions that the native kernels call.

    They make RoPE's angles and the sampler's noise. Most releases of the library leave them alone.
    """
    library = load_library()
    arguments = [(1 + index) * 7.3 for index in range(_LIBM_PROBES)]
    values = []
    for name, kind in ("cosf", ctypes.c_float), ("sinf", ctypes.c_float), ("log", ctypes.c_double):
        values += list(map(ctypes.CFUNCTYPE(kind, kind)((name, library)), arguments))
    return f"{zlib.crc32(np.array(values).data):08x}"


def _computes_with_torch(plan: Plan) -> bool:
    """Whether torch rounds anything of the target's, even where kernels of ours do the rest."""
    shape = plan.target.shape
    in_layers = shape.mixers or shape.encoder
    parts = (part for tensor in plan.target.tensors.values() for part in tensor.with_parts())
    in_loading = plan.options.load_format == "random" or any(part.update for part in parts)
    return bool(in_layers or in_loading)


def _processor() -> str:
    """The CPU's model, as Linux names it."""
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())
