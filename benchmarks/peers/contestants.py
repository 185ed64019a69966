"""What a contestant's name means, and the command that starts its worker."""

import json
import re
from argparse import ArgumentTypeError, Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wire import Chain, parse_chain

ENGINES = ("transformers", "llama.cpp", "openvino", "vllm", "dist_specdec")
CHAIN_PER_REQUEST = ("transformers", "openvino", "dist_specdec")
# Settings that go with each request, so that contestants who differ in them can share a worker.
REQUEST_SETTINGS = {"dist_specdec": ("tree",), "openvino": ("assistant_confidence_threshold",)}
NAME = re.compile(r"([\w.]+)(?:-tp(\d+))?:(\d+|auto)((?:,[\w-]+=[^,]+)*)")


@dataclass(frozen=True)
class Contestant:
    """ENGINE[-tpN]:CHAIN[,KEY=VALUE...]. An upper-case key is an environment variable."""

    name: str
    engine: str
    chain: Chain
    settings: dict[str, Any]  # of the engine, as it starts
    request_settings: dict[str, Any]
    environment: dict[str, str]

    @classmethod
    def parse(cls, name: str) -> "Contestant":
        match = NAME.fullmatch(name)
        if not match or match[1] not in ENGINES:
            raise ArgumentTypeError(
                f"{name!r} is not ENGINE[-tpN]:CHAIN[,KEY=VALUE...]; engines: {', '.join(ENGINES)}"
            )
        engine, tp, chain, extras = match.groups()
        if chain == "auto" and engine not in CHAIN_PER_REQUEST:
            raise ArgumentTypeError(f"{engine} has no automatic chain; give a number")
        if tp and engine != "dist_specdec":
            raise ArgumentTypeError("only dist_specdec takes -tpN")
        pairs = [pair.split("=", 1) for pair in extras.split(",")[1:]]
        settings = {key: _value(text) for key, text in pairs if not key.isupper()}
        if tp:
            settings["tp"] = int(tp)
        per_request = REQUEST_SETTINGS.get(engine, ())
        request_settings = {key: settings.pop(key) for key in per_request if key in settings}
        environment = {key: text for key, text in pairs if key.isupper()}
        return cls(name, engine, parse_chain(chain), settings, request_settings, environment)

    @property
    def worker_name(self) -> str:
        """Contestants with the same one are served by one loaded engine."""
        if self.engine not in CHAIN_PER_REQUEST:
            return self.name
        # An OpenVINO pipeline that has a draft model always uses it.
        plain = self.engine == "openvino" and self.chain == 0
        pairs = sorted((self.settings | self.environment).items())
        engine = f"{self.engine}:0" if plain else self.engine
        return ",".join([engine, *(f"{key}={value}" for key, value in pairs)])

    def is_plain_form_of(self, other: "Contestant") -> bool:
        """Whether this decodes plainly on the same engine and weights. `other` may set more."""
        return (
            self.chain == 0
            and (self.engine, self.environment) == (other.engine, other.environment)
            and self.settings.get("quantize") == other.settings.get("quantize")
            and self.settings.items() <= other.settings.items()
        )

    def converted_models(self, peers: Path) -> tuple[Path, Path] | None:
        """The target and the draft as setup.sh converted them, if this engine needs that."""
        home = peers / self.engine
        if self.engine == "openvino":
            return home / "target", home / "draft"
        if self.engine == "llama.cpp":
            quantize = self.settings.get("quantize")
            target = f"target-{quantize}.gguf" if quantize else "target.gguf"
            return home / target, home / "draft.gguf"
        return None

    def command(self, options: Namespace, role: str = "worker") -> list[str]:
        """How to run this engine's script of that `role`: its worker, or its scorer."""
        home = options.peers / self.engine
        python = options.python if self.engine == "dist_specdec" else home / "bin/python"
        target, draft = self.converted_models(options.peers) or (options.target, options.draft)
        settings = dict(self.settings)
        if self.engine == "llama.cpp":
            settings.pop("quantize", None)  # it has chosen the file
        return [
            str(python),
            str(Path(__file__).with_name(f"{self.engine.replace('.', '_')}_{role}.py")),
            f"--target={target}",
            f"--draft={draft}",
            f"--chain={self.chain}",
            f"--threads={options.threads}",
            f"--max-seq-len={options.max_seq_len}",
            f"--settings={json.dumps(settings)}",
        ]


def _value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
