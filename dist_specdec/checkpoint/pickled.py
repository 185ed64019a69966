"""A one-off safetensors copy of pickled weights, the only form that some drafters have.

A process of its own does the reading, so that torch stays out of the client and the driver.
"""

import hashlib
import logging
import subprocess
import sys
import tempfile
from pathlib import Path

from dist_specdec.checkpoint.tensor_file import TensorFile
from dist_specdec.errors import CheckpointError
from dist_specdec.folders import usual_cache, writable_cache

log = logging.getLogger(__name__)

# `weights_only` builds tensors and plain containers, and refuses any other callable in the pickle.
# An encoder-decoder names its embedding four times, and NLLB's is 1 GB, so only one is kept.
_CONVERT = """
import sys, torch
from safetensors.torch import save_file
try:
    tensors = {}
    for file in sys.argv[2:]:
        tensors.update(torch.load(file, map_location="cpu", weights_only=True))
    shared = tensors.get("shared.weight", tensors.get("model.shared.weight"))
    for name, tensor in tensors.items():
        tied = shared is not None and name.endswith(("embed_tokens.weight", "lm_head.weight"))
        tensors[name] = None if tied and tensor.equal(shared) else tensor.contiguous().clone()
except Exception as error:
    sys.exit(f"it is damaged, or holds more than named tensors ({type(error).__name__})")
save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, sys.argv[1])
"""


def converted(files: list[Path], copy_name: str) -> Path:
    """A safetensors file in the cache, called `copy_name`, with the tensors of these pickles."""
    first = files[0].name
    if absent := [file.name for file in files if not file.is_file()]:
        raise CheckpointError(f"{absent[0]} is missing")
    # The time of the last change cannot be set back, as that of the last modification can.
    versions = [(str(f.resolve()), f.stat().st_size, f.stat().st_ctime_ns) for f in files]
    key = hashlib.sha256(repr(versions).encode())
    name = Path(f"weights-{key.hexdigest()[:20]}", copy_name)
    try:
        if _is_whole(copy := usual_cache() / name) or _is_whole(copy := writable_cache() / name):
            return copy
        log.info("Converting %s to %s", files[0], copy)
        copy.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=copy.parent) as scratch:  # others may be at it too
            partial = Path(scratch, copy.name)
            # -P keeps the working folder, which may be the checkpoint's, off the import path.
            command = [sys.executable, "-P", "-c", _CONVERT, str(partial), *map(str, files)]
            ended = subprocess.run(command, capture_output=True, text=True)
            if ended.returncode:
                reason = ended.stderr.strip().rpartition("\n")[2] or f"status {ended.returncode}"
                raise CheckpointError(f"cannot convert {first}: {reason}")
            partial.replace(copy)
    except OSError as error:
        raise CheckpointError(f"cannot convert {first} into the cache: {error}") from None
    return copy


def _is_whole(copy: Path) -> bool:
    try:
        TensorFile(copy)
    except CheckpointError:
        return False
    return True
