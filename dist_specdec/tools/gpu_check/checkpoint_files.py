"""Writing a model's random weights out as a real checkpoint, for an engine to load."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from dist_specdec.checkpoint import random_values
from dist_specdec.checkpoint.folder import Folder
from dist_specdec.config.options import load_options
from dist_specdec.config.plan import Checkpoint
from dist_specdec.config.tensors import StoredTensor
from dist_specdec.planning.planner import make_plan
from dist_specdec.text.tokenizer import load_tokenizer
from dist_specdec.tools.gpu_check.models import Gemma


def write_checkpoints(model: Gemma, folder: Path, device: torch.device) -> dict[str, Path]:
    """Write the target, its tokenizer and its drafter, and return the options that name them.

    The values are those that `load_format: random` gives on `device`.
    """
    folders = model.write_configs(folder)
    options = load_options(None, {**folders, "load_format": "random"})
    plan = make_plan(options, needs_tokenizer=False)
    assert plan.draft
    lent = set(plan.target.tensors.values())
    _write_weights(plan.target, set(), folders["target"], device)
    _write_weights(plan.draft.checkpoint, lent, folders["draft"], device)
    tokenizer = load_tokenizer(Folder(str(folders["target"]), random=True)).tokenizer
    tokenizer.save(str(folders["target"] / "tokenizer.json"))
    return folders


def _write_weights(
    checkpoint: Checkpoint, borrowed: set[StoredTensor], folder: Path, device: torch.device
) -> None:
    tensors: dict[str, Tensor] = {}
    for stored in checkpoint.tensors.values():
        if stored.quantization:
            tensors |= _packed(stored, device)
        elif stored not in borrowed:
            spans = map(range, stored.shape)
            tensors[stored.name] = random_values.plain(stored, torch.bfloat16, device, *spans)
    save_file({name: each.cpu() for name, each in tensors.items()}, folder / "model.safetensors")


def _packed(stored: StoredTensor, device: torch.device) -> dict[str, Tensor]:
    """A symmetric INT4 matrix as compressed-tensors stores it, eight codes to a word."""
    assert stored.quantization
    rows, inputs = map(range, stored.shape)
    groups = range(stored.quantization.scales.shape[1])
    codes, scales, _ = random_values.parts(stored, device, rows, inputs, groups)
    return {
        f"{stored.name}_packed": codes.view(torch.int32),
        f"{stored.name}_scale": scales,
        f"{stored.name}_shape": torch.tensor(stored.shape),
    }
