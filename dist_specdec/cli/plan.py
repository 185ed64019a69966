"""`dist-specdec plan`: an estimate of memory and speed, which needs no GPU."""

import json
import os
from dataclasses import asdict
from typing import Annotated

import typer
from pydantic import ByteSize, TypeAdapter, ValidationError

from dist_specdec.checkpoint.location import is_folder
from dist_specdec.cli.flags import Config, Json, Values, flags_of
from dist_specdec.cli.summary import replicas_need
from dist_specdec.client.starting import plan_for
from dist_specdec.config.options import Options, load_options
from dist_specdec.config.plan import Plan
from dist_specdec.errors import ConfigError
from dist_specdec.planning.estimate import Estimate, estimate
from dist_specdec.planning.grouping import uneven_experts
from dist_specdec.planning.memory import gib, shared_embedding_bytes

_BATCH_ADVICE = "That limit is max_batch, not memory: raise --max-batch to run more."


@flags_of(Options, "engine", "Engine", omit=["load_format"])
def plan(
    engine: Values,
    memory: Annotated[str, typer.Option(help="Free on each rank's device.")] = "78GiB",
    bandwidth: Annotated[float, typer.Option(help="Each device's, in GB/s.")] = 3000,
    context: Annotated[int, typer.Option(min=2, help="Tokens in a typical sequence.")] = 4096,
    as_json: Json = False,
    config: Config = None,
) -> None:
    """Say what each rank holds and what fits, without loading weights. Exits 1 if it does not."""
    try:
        size = TypeAdapter(ByteSize).validate_python(memory)
    except ValidationError:
        raise ConfigError(f"--memory takes a size such as 80GB or 24GiB, not {memory!r}") from None
    if not 0 < bandwidth < float("inf"):
        raise ConfigError(f"--bandwidth must be a positive number of GB/s, not {bandwidth:g}")
    options = load_options(config, engine)
    local = all(map(_has_local_weights, filter(None, [options.target, options.draft])))
    if not local or (options.adapter and not is_folder(options.adapter)):
        options = options.model_copy(update={"load_format": "random"})
    engine_plan = plan_for(options, needs_tokenizer=False)
    found = estimate(engine_plan, size, bandwidth * 1e9, context)
    caveats = _caveat(engine_plan), _embedding_caveat(engine_plan), _adapter_caveat(options)
    on_experts = _experts_caveat(engine_plan.options, found), uneven_experts(engine_plan)
    caveat = " ".join(filter(None, [*caveats, *on_experts])) or None
    if as_json:
        print(json.dumps(asdict(found) | {"replicas": options.replicas, "caveat": caveat}))
    else:
        parts = _describe(found, size, bandwidth), _describe_replicas(engine_plan, found), caveat
        print("\n".join(filter(None, parts)))
    if not found.fits:
        raise typer.Exit(1)


def _has_local_weights(source: str) -> bool:
    """Whether a checkpoint is one local file, whose header can be read for free.

    Shards may be on their way, so they do not count.
    """
    return os.path.isfile(os.path.expanduser(f"{source}/model.safetensors"))


def _caveat(engine_plan: Plan) -> str | None:
    """A warning that the estimate may miss the target's quantization, if it may.

    ExecuTorch exports Gemma 4 with the config of the plain model.
    """
    known = any(
        tensor.file or tensor.quantization for tensor in engine_plan.target.tensors.values()
    )
    if known or engine_plan.target.shape.architecture != "gemma4":
        return None
    return (
        f"The target is counted in {engine_plan.dtype}, since a config does not show ExecuTorch's "
        "quantization. To count that, give the target and the draft as local folders."
    )


def _embedding_caveat(engine_plan: Plan) -> str | None:
    """A warning that a draft head may be larger than counted, if its files were not read."""
    draft, size = engine_plan.draft, shared_embedding_bytes(engine_plan, 0)
    is_head = draft and engine_plan.options.draft and "embedding" in draft.wiring
    if not (size and draft and is_head and engine_plan.options.load_format == "random"):
        return None
    if draft.checkpoint.shape.hidden != engine_plan.target.shape.hidden:
        return None  # an embedding of its own width could not stand in for the target's
    return (
        "The drafter is taken to borrow the target's embedding. If it stores one, take "
        f"{gib(size)} off --memory."
    )


def _adapter_caveat(options: Options) -> str | None:
    """A warning that the adapter was not read, if the plan is from configs alone."""
    if not options.adapter or options.load_format != "random":
        return None
    return (
        "The adapter is not checked or counted. It takes no memory, unless it changes a tied "
        "embedding or head, which are then held apart."
    )


def _experts_caveat(options: Options, found: Estimate) -> str | None:
    """A warning that the bounds on speed are looser where ranks hold different experts."""
    if options.expert_parallel == 1 or not found.fits:
        return None
    return (
        f"The bounds take a pass's experts to be spread evenly over the {options.expert_parallel} "
        "groups. One stream's seldom are, and each layer waits for its busiest group."
    )


def _describe_replicas(engine_plan: Plan, found: Estimate) -> str | None:
    """What several replicas take and run together. The other figures are one replica's."""
    replicas = engine_plan.options.replicas
    if replicas == 1:
        return None
    text = f"That is one replica. {replicas_need(engine_plan)}"
    if found.fits:
        text += f" They run {replicas * found.batch:,} sequences of that length at once."
    return text


def _describe(found: Estimate, memory: int, bandwidth: float) -> str:
    """The estimate as text: a table of the ranks' memory, then what fits and how fast it runs."""
    rows: list[tuple[str, ...]] = [("rank", "role", "target", "draft", "KV", "working")]
    for rank in found.ranks:
        sizes = rank.target_bytes, rank.draft_bytes, rank.kv_bytes, rank.work_bytes
        rows.append((str(rank.rank), rank.role, *map(gib, sizes)))
    lines = ["{:<5}{:<13}{:>11}{:>11}{:>11}{:>11}".format(*row) for row in rows]
    if not found.fits:
        return "\n".join([*lines, f"\nThis does not fit in {gib(memory)} a rank: {found.problem}"])
    lines += [
        f"\nIn {gib(memory)} a rank: one sequence of up to {found.max_seq_len:,} tokens, "
        f"or {found.batch:,} of {found.context:,} tokens at once.",
        *([_BATCH_ADVICE] if found.batch_limit == "max_batch" else []),
        f"Estimate, not a measurement: at {bandwidth:g} GB/s, reading the weights and KV bounds "
        f"one stream at {found.plain_tokens_per_s:.1f} tokens/s plain.",
    ]
    if found.rounds_per_s:
        lines += [
            f"At chain {found.chain} it bounds it at {found.rounds_per_s:.1f} rounds/s, "
            f"of 1 to {found.chain + 1} tokens each."
        ]
    return "\n".join(lines)
