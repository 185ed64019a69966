"""The GPU backend. Importing any module here imports Triton.

Each file has a family's kernels and the functions that launch them. Grids depend on shapes alone.
Row counts, and the pointers whose alignment follows them, are never specialised on.
"""
