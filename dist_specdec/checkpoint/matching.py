"""Checking a checkpoint's tensors against a model's manifest, without reading their values."""

from collections.abc import Callable, Mapping

from dist_specdec.checkpoint import fused_experts
from dist_specdec.checkpoint.folder import Folder
from dist_specdec.checkpoint.quantization import formats
from dist_specdec.checkpoint.quantization.checks import FLOATS
from dist_specdec.checkpoint.tensor_file import same_values
from dist_specdec.config.tensors import OUTPUT_HEAD, Manifest, StoredTensor

Rename = Callable[[str], str | None]  # from a stored name to the manifest's; None skips the tensor
_DTYPES = {"float32": "F32", "float16": "F16"}


def match_tensors(
    folder: Folder,
    stored: Mapping[str, StoredTensor],
    expected: Manifest,
    rename: Rename,
    integers: tuple[str, ...] = (),
) -> dict[str, StoredTensor]:
    """The stored tensors under the manifest's names, if they are exactly the `expected` ones.

    All must be floating-point or quantized, but for those named in `integers`.
    """
    found: dict[str, StoredTensor] = {}
    for key, tensor in stored.items():
        if (name := rename(key)) is not None:
            twin = found.setdefault(name, tensor)
            if twin is not tensor and not same_values(twin, tensor):
                raise folder.error(
                    f"tensors {twin.name} and {tensor.name} differ, but must be tied"
                )
    with folder.named_in_errors():
        found = fused_experts.separated(found)
    if folder.random:
        found = _stand_ins(folder, expected, rename, integers) | found
    formats.absorb_spare_parts(found, expected)
    extra = list(dict.fromkeys(each.name for name, each in found.items() if name not in expected))
    if missing := [name for name in expected if name not in found]:
        instead = f"; it has {_some(extra)} instead" if extra else ""
        raise folder.error(f"missing tensor {_some(missing)}{instead}")
    if extra:
        raise folder.error(f"unexpected tensor {_some(extra)}, which config.json does not describe")
    for name, tensor in found.items():
        if tensor.shape != expected[name].shape:
            part = "" if tensor.first_row is None else "each matrix of "
            raise folder.error(
                f"{part}tensor {tensor.name} has shape {list(tensor.shape)}, "
                f"but config.json implies {list(expected[name].shape)}"
            )
        allowed = ("I32", "I64") if name in integers else FLOATS
        if tensor.dtype not in allowed and not tensor.quantization:
            raise folder.error(f"tensor {tensor.name} is {tensor.dtype}, not {'/'.join(allowed)}")
    return found


def _stand_ins(
    folder: Folder, expected: Manifest, rename: Rename, integers: tuple[str, ...]
) -> dict[str, StoredTensor]:
    """Tensors of random values, named as transformers would store them.

    The names matter, since they are what a quantization config matches.
    """
    raw = folder.config()
    declared = folder.quantization()
    dtype = _DTYPES.get(str(raw.get("dtype") or raw.get("torch_dtype")), "BF16")
    prefix = "model.language_model." if "text_config" in raw else "model."
    made = {}
    for name, spec in expected.items():
        nested = name != OUTPUT_HEAD and rename(prefix + name) == name
        kind = "I64" if name in integers else dtype
        made[name] = StoredTensor(
            folder.source, None, prefix + name if nested else name, spec.shape, kind
        )
        with folder.named_in_errors():
            made[name] = formats.as_declared(made[name], declared)
    return made


def _some(names: list[str]) -> str:
    return names[0] + (f" (and {len(names) - 1} more)" if len(names) > 1 else "")
