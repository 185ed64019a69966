"""The GPU backend, in Triton. Importing any module here imports Triton.

`backend.py` implements `Kernels`. The files that it calls each have a family's kernels and the
functions that launch them, whose arguments and shapes are those of the `Kernels` methods.

Grids depend on shapes alone, so a CUDA graph can capture a pass. Row counts, and the pointers whose
alignment follows them, are never specialised on.
"""
