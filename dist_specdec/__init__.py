"""Tensor-parallel speculative decoding. These names are public, and nothing else is."""

from dist_specdec.client.engine import Engine
from dist_specdec.client.starting import connect, start
from dist_specdec.errors import (
    CheckpointError,
    ConfigError,
    EngineError,
    Error,
    QueueFullError,
    RequestError,
)
from dist_specdec.results import Delta, DraftRequest, Result, Translation

__version__ = "0.2.0"  # also in pyproject.toml; a Ray job gets the package without its metadata

__all__ = [
    "CheckpointError",
    "ConfigError",
    "Delta",
    "DraftRequest",
    "Engine",
    "EngineError",
    "Error",
    "QueueFullError",
    "RequestError",
    "Result",
    "Translation",
    "__version__",
    "connect",
    "start",
]
