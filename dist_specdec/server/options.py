"""The server's own options, and its fixed limits."""

import os
from typing import Annotated, Literal

from pydantic import BeforeValidator, ByteSize, Field

from dist_specdec.config.validation import Settings
from dist_specdec.errors import ConfigError

KEY_VARIABLE = "DIST_SPECDEC_API_KEY"

MAX_N = 16
MAX_PROMPTS = 64
MAX_MESSAGES = 2048  # some templates take time that grows with the square of this
MAX_TOOLS = 128
MAX_TOP_LOGPROBS = 20
MAX_PROMPT_LOGPROBS = 1 << 20  # in one response; they take some hundreds of MB to render
STALL_S = 60  # for a body to arrive, and for a reader to take anything

_LogLevel = Annotated[
    Literal["debug", "info", "warning", "error"], BeforeValidator(lambda name: str(name).lower())
]


class ServerOptions(Settings):
    """The flags of `dist-specdec serve` that are not the engine's."""

    host: str = Field("127.0.0.1", min_length=1, description="The address to listen on.")
    port: int = Field(8000, ge=0, le=65535, description="0 takes a free one.")
    served_model_name: str | None = Field(
        None, min_length=1, description="What clients call the model; --target by default."
    )
    max_body_size: ByteSize = Field(
        "4MiB",
        gt=0,
        validate_default=True,
        description="A larger request gets 413.",
    )
    stream_interval: float = Field(
        0.04, ge=0, le=10, description="Seconds of output to gather into a chunk; 0 for none."
    )
    drain_timeout: float = Field(
        20, ge=0, le=86400, description="Seconds that open requests get after SIGTERM."
    )
    log_level: _LogLevel = Field(
        "info", description="debug, info, warning or error. From info down, requests are logged."
    )


def read_api_key() -> str | None:
    """The key that clients must send, from the environment; None if they need none."""
    key = os.environ.get(KEY_VARIABLE)
    if key is not None and not key.strip():  # most likely a secret that failed to expand
        raise ConfigError(f"{KEY_VARIABLE} is empty; give it a key, or unset it to need none")
    return key and key.strip()
