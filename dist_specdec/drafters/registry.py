"""The drafting methods, and which of them an engine's options ask for."""

from importlib import import_module

from dist_specdec.checkpoint.folder import Folder
from dist_specdec.config.options import Options
from dist_specdec.config.validation import unknown
from dist_specdec.drafters import relatives
from dist_specdec.drafters.method import Method
from dist_specdec.errors import ConfigError

# The first to recognise a checkpoint reads it. `model` accepts almost anything, so it comes last.
_FOLDERS = (
    "assistant",
    "dspark",
    "dflash2",
    "dflash",
    "external",
    "mistral_eagle",
    "eagle3",
    "mtp",
    "pard",
    "model",
)


def _method_in(folder: str) -> Method:
    return import_module(f"{__package__}.{folder}.config").METHOD


METHODS: dict[str, Method] = {method.name: method for method in map(_method_in, _FOLDERS)}
_EXTERNAL = "external"  # users ask for it by naming a class
WITHOUT_RANKS = ("none", "suffix")  # plain decoding, and drafts that the driver finds by itself
NAMES = (*WITHOUT_RANKS, *(name for name in METHODS if name != _EXTERNAL))  # besides "auto"


def named_method(options: Options) -> Method | None:
    """The method that the options name. None for "auto", and for those without ranks."""
    if options.external:
        return METHODS[_EXTERNAL]
    if options.method not in (known := ["auto", *NAMES]):
        raise ConfigError(unknown("method", options.method, known))
    return METHODS.get(options.method)


def check_method(options: Options) -> None:
    """Refuse a method that is unknown, or does not go with `draft` or `draft_tp`."""
    method = named_method(options)
    if options.external:
        if (options.draft_tp or 1) > 1:
            raise ConfigError("a drafter of your own runs on one rank; leave draft_tp unset")
    elif options.method == "suffix" and options.draft:
        raise ConfigError("method 'suffix' takes no draft; set boost to use both")
    elif method and method.recognises and not options.draft:
        raise ConfigError(f"method {method.name!r} needs a draft checkpoint; set draft")
    elif method and not method.recognises and options.draft:
        raise ConfigError(
            f"method {method.name!r} takes no draft: its modules are the target's own"
        )


def draft_ranks(options: Options) -> int:
    """How many ranks hold the drafter: 0 if there is none, or it runs in the driver."""
    check_method(options)
    if options.external:
        return 1
    drafts = named_method(options) or (options.method == "auto" and options.draft)
    return (options.draft_tp or options.tp) if drafts else 0


def recognise(folder: Folder, wanted: Method | None) -> Method:
    """The method to read a draft checkpoint by. One that the user `wanted` must suit it."""
    config = folder.config()
    relative = relatives.named_by_config(config)  # first, since it needs no weight file
    names = () if relative else folder.tensors().keys()
    if relative := relative or relatives.named_by_tensors(names):
        raise folder.error(f"{relative} drafters are not implemented")
    suited = (m for m in METHODS.values() if m.recognises and m.recognises(config, names))
    if (found := next(suited, None)) is None:
        raise folder.error(f"{config['speculators_model_type']!r} drafters are not implemented")
    if wanted and wanted is not found and not (wanted.stands_alone and found.stands_alone):
        raise folder.error(f"this checkpoint suits method {found.name!r}, not {wanted.name!r}")
    return wanted or found
