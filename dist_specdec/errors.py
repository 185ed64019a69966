"""Every error that the package raises on purpose."""


class Error(Exception):
    """Base class. The message names the cause and, where there is one, the remedy.

    Code tells errors apart by their class and by `param`, never by their wording.
    """

    def __init__(self, *arguments: object, param: str | None = None) -> None:
        super().__init__(*arguments)
        self.param = param  # the option or request parameter at fault, if it is one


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
