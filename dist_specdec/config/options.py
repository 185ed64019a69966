"""Engine options: the same as flags, YAML keys and keyword arguments."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import BeforeValidator, ByteSize, Field, field_validator, model_validator

from dist_specdec.config import vllm_names
from dist_specdec.config.textfile import read_text
from dist_specdec.config.validation import Settings, validate
from dist_specdec.errors import ConfigError

MAX_CHAIN = 16  # the most drafts that one sequence may have in a row, each after the last
MAX_TREE = 63  # the most drafts that one sequence may have in a round, as a tree
_SHORT_TYPES = {"bf16": "bfloat16", "fp32": "float32", "fp8": "float8", "fp8_e4m3": "float8"}


def _chain(value: Any) -> int | str:
    text = str(value)
    if text == "auto":
        return text
    if not text.isdecimal() or int(text) > MAX_CHAIN:
        raise ValueError(f"use 'auto' or a number from 0 to {MAX_CHAIN}")
    return int(text)


def _path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _revision(value: Any) -> str:
    if not isinstance(value, str):  # YAML reads the tag 1.10 as the number 1.1
        raise ValueError("write it as text, in quotes")
    if not re.fullmatch(r"[^@\s]+", value):
        raise ValueError("use the name of a branch or tag, or a commit's hash")
    return value


Chain = Annotated[int | Literal["auto"], BeforeValidator(_chain)]
Tree = Annotated[int, Field(ge=0, le=MAX_TREE)]
FolderOrHubId = Annotated[str, Field(min_length=1), BeforeValidator(_path)]
Revision = Annotated[str, BeforeValidator(_revision)]


class Options(Settings):
    """An engine's options. Each field is a flag, a YAML key and an argument of `start`."""

    target: FolderOrHubId = Field(description="The target model: a folder or hub id.")
    revision: Revision | None = Field(None, description="The target's hub branch, tag or commit.")
    adapter: FolderOrHubId | None = Field(
        None, description="A PEFT LoRA to merge into the target: a folder or hub id."
    )
    draft: FolderOrHubId | None = Field(None, description="The drafter: a folder or hub id.")
    draft_revision: Revision | None = Field(
        None, description="The drafter's hub branch, tag or commit."
    )
    method: str = Field(
        "auto",
        description="auto (from the checkpoint), {methods}, or module:Class.",  # see cli/flags.py
    )
    boost: bool = Field(False, description="Let suffix matches join or replace the drafts.")
    draft_option: dict[str, Any] = Field({}, description="A drafter's own setting, as KEY=VALUE.")
    chain: Chain = Field("auto", description="Drafts per round: a number, or auto.")
    tree: Tree | None = Field(
        None, description="Drafts per round as a tree, no deeper than --chain; 0 for a chain."
    )
    tp: int = Field(1, ge=1, description="The target's tensor-parallel degree.")
    expert_parallel: int = Field(
        1, ge=1, description="Groups of the --tp ranks, each with whole experts of its own."
    )
    attention_dp: int = Field(
        1, ge=1, description="Groups of the --tp ranks, each attending to requests of its own."
    )
    spare_experts: int = Field(
        0, ge=0, description="Slots a layer for copies of busy experts, over all expert groups."
    )
    replicas: int = Field(1, ge=1, le=64, description="Whole engines behind one handle, on Ray.")
    draft_tp: int | None = Field(None, ge=1, description="The draft's degree; --tp by default.")
    draft_placement: Literal["colocated", "dedicated"] = Field(
        "colocated", description="colocated, or dedicated for draft ranks of their own."
    )
    runtime: Literal["ray", "torchrun", "local"] | None = Field(
        None, description="ray (default), torchrun (detected) or local (one process)."
    )
    address: str | None = Field(None, description="A Ray cluster to use; embedded by default.")
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="auto, cpu or cuda.")
    dtype: Literal["auto", "bfloat16", "float32"] = Field(
        "auto", description="auto, bfloat16 (bf16) or float32 (fp32)."
    )
    quantize: Literal["none", "int8", "int4"] = Field(
        "none", description="none, or int8 or int4 to round the target's matrices as they load."
    )
    threads: int | None = Field(None, ge=1, description="CPU threads per rank.")
    kernels: Literal["auto", "native", "triton", "torch"] = Field(
        "auto", description="auto, native (C, for x86-64), triton (for GPUs) or torch."
    )
    graphs: bool = Field(True, description="Replay recorded passes, as CUDA graphs on a GPU.")
    load_format: Literal["auto", "random"] = Field(
        "auto", description="auto, or random to time a model from its config alone."
    )
    exact: bool = Field(True, description="Give the same bits in any batch and at any TP degree.")
    max_seq_len: int | None = Field(
        None, ge=2, description="Prompt plus output; by default what model and KV memory allow."
    )
    kv_cache_memory: ByteSize | None = Field(
        None, description="KV per rank, such as 8GiB; by default what a GPU has free, else 2GiB."
    )
    kv_cache_dtype: Literal["auto", "float8"] = Field(
        "auto", description="auto (the engine's dtype), or float8 (fp8), which changes the output."
    )
    prefix_cache: bool = Field(True, description="Reuse the KV of earlier prompts.")
    max_batch: int = Field(32, ge=1, le=4096, description="Sequences that run at once.")
    max_batch_tokens: int = Field(512, ge=1, description="Tokens per pass, not counting drafts.")
    max_queue: int = Field(1024, ge=0, description="Requests that may wait beyond --max-batch.")
    step_timeout: float = Field(
        120, gt=0, le=86400, description="Seconds until a rank counts as hung."
    )
    max_restarts: int = Field(3, ge=0, description="Rebuilds allowed after a lost rank or driver.")
    placement_timeout: float | None = Field(
        None, gt=0, description="Seconds to wait for Ray's resources; 15, or 600 in a restart."
    )
    tokenizer_path: FolderOrHubId | None = Field(
        None, description="For a target with no tokenizer."
    )

    @property
    def external(self) -> bool:
        """Whether `method` names a class of the user's."""
        return ":" in self.method

    @field_validator("dtype", "kv_cache_dtype", mode="before")
    @classmethod
    def _spell_out_type(cls, value: Any) -> Any:
        return _SHORT_TYPES.get(value, value) if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        """What depends on the method is checked by drafters/registry.py."""
        if self.draft_option and self.method == "auto" and not (self.draft or self.boost):
            raise ValueError("draft_option has no drafter to apply to; set draft or method")
        if self.draft_revision and not self.draft:
            raise ValueError("draft_revision has no draft to apply to; set draft")
        if self.address and self.runtime not in (None, "ray"):
            raise ValueError(f"address names a Ray cluster, but runtime is {self.runtime!r}")
        for name in ("expert_parallel", "attention_dp"):
            if self.tp % (groups := getattr(self, name)):
                raise ValueError(
                    f"{name} is {groups}, which does not divide tp, {self.tp}; tp counts the ranks "
                    f"of all groups, so set it to a multiple of {groups}"
                )
        if self.spare_experts and self.expert_parallel == 1:
            raise ValueError(
                "spare_experts has no groups to copy experts between; set expert_parallel"
            )
        return self


def load_options(config: str | os.PathLike[str] | None, overrides: Mapping[str, Any]) -> Options:
    """Options from a YAML file, if any, with `overrides` on top."""
    stored = _read_yaml(Path(config)) if config else {}
    values = _spell(stored) | _spell(overrides)
    vllm_names.refuse(values)
    return validate(Options, values, ConfigError, "option")


def _spell(values: Mapping[str, Any]) -> dict[str, Any]:
    """Accept a key as its flag is written: `max-batch`, `no-exact`. None means the default."""
    spelt = {}
    for written, value in values.items():
        key = str(written).lstrip("-").replace("-", "_")
        if key in ("no_exact", "no_graphs", "no_prefix_cache") and isinstance(value, bool):
            key, value = key.removeprefix("no_"), not value
        if value is not None or key not in Options.model_fields:
            spelt[key] = value
    return spelt


def _read_yaml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        values, tree = yaml.safe_load(text), yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else path
        raise ConfigError(f"{place}: not valid YAML: {getattr(error, 'problem', error)}") from None
    if values is None or tree is None:
        return {}
    if not isinstance(values, dict):
        raise ConfigError(f"{path} must hold `option: value` lines")
    seen = set()
    for key, _ in tree.value:
        name = key.value.replace("-", "_")
        if name in seen:
            raise ConfigError(f"{path}, line {key.start_mark.line + 1}: {name!r} is set twice")
        seen.add(name)
    return values
