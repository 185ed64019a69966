"""Where a checkpoint's files are: in a local folder, or in one commit of a hub repository."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dist_specdec.checkpoint import mistral_layout
from dist_specdec.checkpoint.quantization import formats
from dist_specdec.errors import CheckpointError

if TYPE_CHECKING:
    from dist_specdec.checkpoint.hub import Snapshot

_HUB_ID = re.compile(r"(?P<repository>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<revision>[^@\s]+))?")
# What is fetched from the hub at once. Weights are fetched only when they are asked for.
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "adapter_config.json",
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    mistral_layout.PARAMS,
    *formats.SETTINGS_FILES,
]
OLDER_TOKENIZER = ("vocab.json", "merges.txt")  # fetched only where there is no tokenizer.json


class Location:
    """A local folder, or a hub id with an optional `@revision`, and the files that it has.

    `source` names these very files on any host: it is an absolute path, or `id@commit`.
    """

    def __init__(self, source: str) -> None:
        self.snapshot: Snapshot | None = None
        self._folder = Path(os.path.expanduser(source)).absolute()
        if os.path.isdir(self._folder):
            self.name = self.source = str(self._folder)
            return
        if os.path.exists(self._folder) or not (hub_id := _HUB_ID.fullmatch(source)):
            raise CheckpointError(f"{source} is neither a checkpoint folder nor a hub id")
        from dist_specdec.checkpoint import hub  # slow to import

        self.name = hub_id["repository"]
        self.snapshot = hub.Snapshot(self.name, hub_id["revision"], _SMALL_FILES)
        self.source = f"{self.name}@{self.snapshot.commit}"

    @property
    def path(self) -> Path:
        """The folder on this host. For a hub id, it holds only what has been fetched."""
        return self.snapshot.path if self.snapshot else self._folder

    def small_files(self) -> list[Path]:
        """Its configs, tokenizer and templates, as this host has them."""
        patterns = [*_SMALL_FILES, *OLDER_TOKENIZER]
        return [file for pattern in patterns for file in self.path.glob(pattern)]

    def has(self, name: str) -> bool:
        """Whether there is such a file, fetched or not."""
        return self.snapshot.has(name) if self.snapshot else self.holds(name)

    def holds(self, name: str) -> bool:
        """Whether this host has the file already, as it has all the small ones that exist."""
        return os.path.isfile(self.path / name)

    def fetch(self, names: Iterable[str]) -> None:
        """See that this host has these files."""
        if self.snapshot:
            self.snapshot.fetch(names)

    def json(self, name: str, required: bool = True) -> dict[str, Any]:
        """The object in one of its JSON files; empty if an optional file is absent."""
        try:
            value = json.loads((self.path / name).read_bytes())
        except FileNotFoundError:
            if required:
                raise self.error(f"{name} is missing") from None
            return {}
        except (OSError, ValueError) as error:
            raise self.error(f"cannot read {name}: {error}") from None
        if not isinstance(value, dict):
            raise self.error(f"{name} must hold a JSON object")
        return value

    def error(self, problem: str) -> CheckpointError:
        """An error to raise about this checkpoint."""
        return CheckpointError(f"{self.name}: {problem}")

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        """Make any `CheckpointError` raised inside say which checkpoint it is about."""
        try:
            yield
        except CheckpointError as error:
            raise self.error(str(error).removeprefix(f"{self.name}: ")) from None


def is_folder(source: str) -> bool:
    """Whether a source is a local folder. Anything else is taken for a hub id."""
    return os.path.isdir(os.path.expanduser(source))
