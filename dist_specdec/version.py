"""The package's release, in a module that every layer may import."""

__version__ = "0.9.0"  # also in pyproject.toml; a Ray job gets the package without its metadata
