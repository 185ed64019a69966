"""Target models, a folder for each family. `registry.py` lists them.

A folder's `config.py` reads the checkpoint's config and lists its tensors, without torch. Its
`model.py` has the arithmetic, unless Llama's serves. docs/extending.md shows how to add one.
"""
