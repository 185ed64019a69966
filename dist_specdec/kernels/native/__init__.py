"""The CPU backend: C kernels, compiled for this machine on first use.

`backend.py` turns each `Kernels` method into calls, which `calls.py` runs or records, under the
check in `guard.py`. `team.c` spreads them over threads, and the other C files hold the kernels.
`packing.py` and `quantized.py` lay out the weights, and `build.py` compiles.
"""
