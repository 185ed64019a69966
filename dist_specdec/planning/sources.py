"""Opening the folders and hub repositories that an engine's options name."""

import logging
from collections.abc import Mapping

from dist_specdec.checkpoint.adapter import CONFIG as ADAPTER_CONFIG
from dist_specdec.checkpoint.adapter import Adapter
from dist_specdec.checkpoint.folder import Folder
from dist_specdec.checkpoint.location import is_folder
from dist_specdec.checkpoint.weight_files import ADAPTER, MODEL, WeightFiles
from dist_specdec.config.options import Options
from dist_specdec.errors import CheckpointError, ConfigError
from dist_specdec.models.reading import read_shape
from dist_specdec.text.tokenizer import has_tokenizer

log = logging.getLogger(__name__)

_TOKENIZER_SETTINGS = ("tokenizer_config.json", "chat_template.jinja")


class Sources:
    """The target, its adapter, its tokenizer and the draft, each hub id resolved to one commit.

    `commits` maps each hub id, as it was asked for, to `id@commit`. Passing another plan's makes
    this one read the same files. Only small files are fetched until `download` is called.
    """

    target: Folder  # once `open_target` has been called, which an update of the drafter skips

    def __init__(self, options: Options, commits: Mapping[str, str]) -> None:
        self.commits = dict(commits)
        self._options = options
        self._random = options.load_format == "random"
        self._models: list[Folder] = []  # whose weights are to be read
        self.adapter: Adapter | None = None
        self.adapter_source: str | None = None  # of the option `adapter`, if that is applied
        self.draft: Folder | None = None
        self.draft_adapter: Adapter | None = None

    def open_target(self, own_adapter_wins: bool = False) -> None:
        """Open the target and its adapter. One of its own, beside the option, is a mistake.

        In an update it is not: with `own_adapter_wins`, it takes the option's place.
        """
        options = self._options
        named = self._open(_at(options.target, options.revision, "revision"))
        self.target, self.adapter = self._base_and_adapter(named)
        self._models.append(self.target)
        if options.adapter and not (self.adapter and own_adapter_wins):
            adapter = Adapter(self._open(options.adapter))
            if self.adapter and self.adapter.folder.source != adapter.folder.source:
                raise ConfigError(
                    f"the target {named.name} has an adapter of its own, and only one is applied; "
                    "name its base as the target, or leave adapter unset"
                )
            self.adapter = adapter
            self.adapter_source = adapter.folder.source
        if read_shape(self.target).encoder:  # NLLB is published only as a pickle
            self.target.pickles = True

    def open_tokenizer(self) -> Folder:
        """The folder of the tokenizer. An adapter's comes first, since it may add tokens."""
        if self._options.tokenizer_path:
            folder = self._open(self._options.tokenizer_path)
            folder.random = False  # no stand-in replaces a tokenizer that was asked for
            return folder
        if self.adapter and has_tokenizer(self.adapter.folder):
            return self.adapter.folder
        if self.adapter and self.adapter.folder.source != self.target.source:
            for name in filter(self.adapter.folder.holds, _TOKENIZER_SETTINGS):
                log.warning(
                    "%s: %s is not used, since there is no tokenizer.json beside it",
                    *(self.adapter.folder.name, name),
                )
        return self.target

    def open_draft(self, source: str) -> None:
        pinned = _at(source, self._options.draft_revision, "draft_revision")
        named = self._open(pinned, pickles=True)
        self.draft, self.draft_adapter = self._base_and_adapter(named, pickles=True)
        self._models.insert(0, self.draft)

    @property
    def pending(self) -> bool:
        """Whether some weights are still to be downloaded."""
        # All are asked, so that each warns of its files now, before any download.
        return bool([weights for weights in self._weights() if weights.pending])

    def download(self) -> None:
        for weights in self._weights():
            weights.download()

    def _weights(self) -> list[WeightFiles]:
        holders = [self.adapter, self.draft_adapter, *self._models]
        return [] if self._random else [each.weights for each in holders if each]

    def _open(self, source: str, pickles: bool = False) -> Folder:
        folder = Folder(self.commits.get(source, source), self._random, pickles)
        if folder.snapshot:
            self.commits |= {source: folder.source}
        return folder

    def _base_and_adapter(
        self, folder: Folder, pickles: bool = False
    ) -> tuple[Folder, Adapter | None]:
        """What a folder stands for, as in transformers, if PEFT has saved an adapter in it.

        A local folder that also holds a model is the base. Otherwise the adapter names its base.
        """
        if not folder.holds(ADAPTER_CONFIG):
            return folder, None
        holds_model = folder.holds("config.json") and WeightFiles(folder, MODEL).exist
        if holds_model and not WeightFiles(folder, ADAPTER).exist:
            log.warning("%s has %s but no %s, so none is applied", *_names(folder))
            return folder, None
        adapter = Adapter(folder)
        if holds_model and not folder.snapshot:
            log.warning(
                "%s holds a model and an adapter, which is applied to it. If it is merged into "
                "that model already, remove %s and %s",
                *_names(folder),
            )
            return folder, adapter
        try:
            base = self._open_base(adapter, pickles)
        except CheckpointError as error:
            remedy = "name an unquantized base as the target, and this as the adapter"
            if holds_model:
                remedy += ", or download this without its adapter_* files to run its own weights"
            raise folder.error(f"this adapter's base cannot be used; {remedy}: {error}") from None
        if holds_model:
            log.warning(
                "%s: as in transformers, its own weights are not read, and its adapter is applied "
                "to %s",
                *(folder.name, base.name),
            )
        else:
            log.info("%s is an adapter for %s", folder.name, base.name)
        return base, adapter

    def _open_base(self, adapter: Adapter, pickles: bool) -> Folder:
        """The model that an adapter's config names."""
        if not (source := adapter.config.base_model_name_or_path):
            raise CheckpointError("base_model_name_or_path is not set")
        if adapter.config.revision and not is_folder(source):
            source = f"{source}@{adapter.config.revision}"
        base = self._open(source, pickles)
        if base.holds(ADAPTER_CONFIG) and WeightFiles(base, ADAPTER).exist:
            raise base.error("it has an adapter too, and only one is applied")
        base.quantization()  # refuses the bitsandbytes files on which QLoRAs are trained
        return base


def _names(folder: Folder) -> tuple[str, str, str]:
    """The folder and an adapter's two files, for a message."""
    return folder.name, ADAPTER_CONFIG, ADAPTER


def _at(source: str, revision: str | None, option: str) -> str:
    """A hub id with the revision that an option gives it."""
    if revision is None:
        return source
    if is_folder(source):
        raise ConfigError(f"{option} applies to a hub id, but {source} is a local folder")
    if "@" in source:
        raise ConfigError(f"{source} names a revision already; leave {option} unset")
    return f"{source}@{revision}"
