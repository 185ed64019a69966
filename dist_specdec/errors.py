"""Every error that the package raises on purpose."""


class Error(Exception):
    """Base class. The message names the cause and, where there is one, the remedy."""


class ConfigError(Error):
    """Engine options or an input file cannot be used as given."""


class CheckpointError(ConfigError):
    """A checkpoint is missing, damaged, unsupported or made for another target."""


class RequestError(Error):
    """One request was refused. The engine and other requests are unaffected."""


class QueueFullError(RequestError):
    """`max_queue` requests are already waiting."""


class EngineError(Error):
    """The engine is closed or has failed."""


SCHEMA_FAILED = "json_schema failed"  # begins the error of an output that its schema cut off


def raised_for(error: str) -> Error:
    """For a request that ended with this `Result.error`."""
    return (RequestError if error.startswith(SCHEMA_FAILED) else EngineError)(error)
