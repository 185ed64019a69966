"""Paths and helpers that many tests share."""

import json
import os
from pathlib import Path

import pytest

from dist_specdec import CheckpointError
from dist_specdec.checkpoint.folder import Folder
from dist_specdec.kernels.native.build import Unavailable, load_library

ROOT = Path(__file__).parents[1]
CHECKPOINTS = ROOT / "tests" / "checkpoints"
GEMMA = CHECKPOINTS / "gemma4-tiny"
GEMMA_HEAD = CHECKPOINTS / "gemma4-tiny-eagle3"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_HEAD = CHECKPOINTS / "smollm2-135m-eagle3"


def expected_cases(head):
    return json.loads((head / "expected.json").read_text())["cases"]


def skip_unless(available, reason):
    """Skip for want of a program or a model, except in CI, where nothing may be skipped."""
    if not available:
        (pytest.fail if os.environ.get("DIST_SPECDEC_NO_SKIPS") else pytest.skip)(reason)


def downloaded(hub_id):
    """A hub model's folder with its weights, or a skip where the hub is out of reach."""
    try:
        folder = Folder(hub_id)
        folder.weights.download()
        folder.tensors()
    except CheckpointError as error:
        skip_unless(False, str(error))
    return folder.path


def native_library(*machine):
    """The native kernels' library, or a skip where it cannot be built."""
    try:
        return load_library(*machine)
    except Unavailable as reason:
        skip_unless(False, str(reason))
