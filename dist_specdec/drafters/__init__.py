"""Drafters, a folder for each method. `registry.py` lists them.

A folder's `config.py` reads the checkpoint into a `Draft`, without torch. Its `drafter.py` proposes
tokens on a rank. docs/extending.md shows how to add one.
"""
