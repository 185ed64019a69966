"""The native kernels' products on bf16 and on quantized matrices of the 31B's MLP size.

    python benchmarks/quantized_linears.py [MARCH]

Each format's matrices together are far larger than the CPU's caches. MARCH is the compiler's
-march: `native` by default, or `haswell` for AVX2.
"""

import sys
import time

import torch

from dist_specdec.kernels.native.backend import NativeKernels
from dist_specdec.kernels.native.build import load_library
from dist_specdec.kernels.quantized import Quantized

OUTPUTS, INPUTS, COPIES = 21504, 5376, 4
ROWS = (1, 4, 64)


def formats():
    def scales(group):
        return torch.rand(OUTPUTS, INPUTS // group).bfloat16()

    yield "bf16", torch.randn(OUTPUTS, INPUTS).bfloat16()
    codes = torch.randint(127, (OUTPUTS, INPUTS), dtype=torch.uint8)
    yield "INT4, groups of 32", Quantized(codes[:, : INPUTS // 2], scales(32), scales(32), 32)
    yield "INT8, groups of 32", Quantized(codes.view(torch.int8), scales(32), None, 32)
    yield (
        "FP8, per channel",
        Quantized(codes.view(torch.float8_e4m3fn), scales(INPUTS), None, INPUTS),
    )


def seconds(kernels, matrices, rows):
    x, times = torch.randn(rows, INPUTS), []
    for _ in range(7 if rows < 16 else 2):
        start = time.perf_counter()
        for matrix in matrices:
            kernels.linear(x, matrix)
        times.append(time.perf_counter() - start)
    return min(times) / len(matrices)


def main(machine="native"):
    print(f"{torch.get_num_threads()} threads; ms a matrix at {ROWS} rows, and GB/s at one")
    for name, weight in formats():
        kernels = NativeKernels(torch.bfloat16, load_library(machine))
        matrices = [kernels.pack(weight) for _ in range(COPIES)]
        times = [seconds(kernels, matrices, rows) for rows in ROWS]
        cells = "".join(f"{1000 * each:8.2f}" for each in times)
        print(f"{name:20}{cells}{matrices[0].nbytes / times[0] / 1e9:8.0f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
