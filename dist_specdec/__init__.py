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
from dist_specdec.version import __version__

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
