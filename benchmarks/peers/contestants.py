"""What a contestant's name means, and the command that starts its worker."""

import json
import re
from argparse import ArgumentTypeError, Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wire import Chain, parse_chain

ENGINES = ("transformers", "llama.cpp", "vllm", "dist_specdec")
CHAIN_PER_REQUEST = ("transformers", "dist_specdec")
NAME = re.compile(r"([\w.]+)(?:-tp(\d+))?:(\d+|auto)((?:,[\w-]+=[^,]+)*)")


@dataclass(frozen=True)
class Contestant:
    """ENGINE[-tpN]:CHAIN[,KEY=VALUE...]. An upper-case key is an environment variable."""

    name: str
    engine: str
    chain: Chain
    settings: dict[str, Any]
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
        environment = {key: text for key, text in pairs if key.isupper()}
        return cls(name, engine, parse_chain(chain), settings, environment)

    @property
    def family(self) -> str:
        """Contestants that differ in at most their chain have the same family."""
        return re.sub(r":(\d+|auto)", "", self.name, count=1)

    @property
    def worker_name(self) -> str:
        return self.family if self.engine in CHAIN_PER_REQUEST else self.name

    def command(self, options: Namespace) -> list[str]:
        home = options.peers / self.engine
        python = options.python if self.engine == "dist_specdec" else home / "bin/python"
        target, draft = options.target, options.draft
        if self.engine == "llama.cpp":
            target, draft = home / "target.gguf", home / "draft.gguf"
        return [
            str(python),
            str(Path(__file__).with_name(f"{self.engine.replace('.', '_')}_worker.py")),
            f"--target={target}",
            f"--draft={draft}",
            f"--chain={self.chain}",
            f"--threads={options.threads}",
            f"--max-seq-len={options.max_seq_len}",
            f"--settings={json.dumps(self.settings)}",
        ]


def _value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
