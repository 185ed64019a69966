"""Checks of every Triton kernel: against the torch reference, and for row-invariance."""
