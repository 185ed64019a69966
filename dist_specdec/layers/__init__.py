"""Tensor-parallel building blocks. Each loads its own slice of the weights."""
