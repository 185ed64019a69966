"""Checks of the GPU path against the reference, for any machine that has a GPU."""
