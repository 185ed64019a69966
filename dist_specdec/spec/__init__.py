"""Torch-free descriptions: options, model shapes, who owns which heads, cache groups."""
