"""`dist-specdec plan`."""

import json
import os
from dataclasses import asdict
from typing import Annotated

import typer
from pydantic import ByteSize, TypeAdapter, ValidationError

from dist_specdec.cli.flags import Config, Json, Values, flags_of
from dist_specdec.client.starting import plan_for
from dist_specdec.config.options import Options, load_options
from dist_specdec.config.plan import Plan
from dist_specdec.errors import ConfigError
from dist_specdec.planning.estimate import Estimate, estimate
from dist_specdec.planning.memory import gib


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
    if not all(map(_at_hand, filter(None, [options.target, options.draft]))):
        options = options.model_copy(update={"load_format": "random"})
    laid = plan_for(options, needs_tokenizer=False)
    found, caveat = estimate(laid, size, bandwidth * 1e9, context), _caveat(laid)
    if as_json:
        print(json.dumps(asdict(found) | {"caveat": caveat}))
    else:
        print(_describe(found, size, bandwidth) + (f"\n{caveat}" if caveat else ""))
    if not found.fits:
        raise typer.Exit(1)


def _at_hand(source: str) -> bool:
    """Then its header can be read for free. Shards may be on their way, so they do not count."""
    return os.path.isfile(os.path.expanduser(f"{source}/model.safetensors"))


def _caveat(laid: Plan) -> str | None:
    """ExecuTorch exports Gemma 4 with the config of the plain model."""
    known = any(tensor.file or tensor.quantization for tensor in laid.target.tensors.values())
    if known or laid.target.shape.architecture != "gemma4":
        return None
    return (
        f"The target is counted in {laid.dtype}, since a config does not show ExecuTorch's "
        "quantization. To count that, give the target and the draft as local folders."
    )


def _describe(found: Estimate, memory: int, bandwidth: float) -> str:
    rows: list[tuple[str, ...]] = [("rank", "role", "target", "draft", "KV", "working")]
    rows += [
        (str(r.rank), r.role, *map(gib, (r.target_bytes, r.draft_bytes, r.kv_bytes, r.work_bytes)))
        for r in found.ranks
    ]
    lines = ["{:<5}{:<13}{:>11}{:>11}{:>11}{:>11}".format(*row) for row in rows]
    if not found.fits:
        return "\n".join([*lines, f"\nThis does not fit in {gib(memory)} a rank: {found.problem}"])
    lines += [
        f"\nIn {gib(memory)} a rank: one sequence of up to {found.max_seq_len:,} tokens, "
        f"or {found.batch:,} of {found.context:,} tokens at once.",
        f"Estimate, not a measurement: at {bandwidth:g} GB/s, reading the weights and KV bounds "
        f"one stream at {found.plain_tokens_per_s:.1f} tokens/s plain.",
    ]
    if found.rounds_per_s:
        lines += [
            f"At chain {found.chain} it bounds it at {found.rounds_per_s:.1f} rounds/s, "
            f"of 1 to {found.chain + 1} tokens each."
        ]
    return "\n".join(lines)
