"""Applying a LoRA adapter to a checked checkpoint. The ranks do the arithmetic as they load."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

from dist_specdec.checkpoint.adapter import Adapter
from dist_specdec.checkpoint.tensor_file import same_values
from dist_specdec.config.plan import Checkpoint
from dist_specdec.config.tensors import EMBEDDING, OUTPUT_HEAD, LowRankUpdate, StoredTensor
from dist_specdec.errors import CheckpointError
from dist_specdec.models.registry import FAMILIES

ChangeT = TypeVar("ChangeT", StoredTensor, LowRankUpdate)
_VOCABULARY = (EMBEDDING, OUTPUT_HEAD)


def with_adapter(base: Checkpoint, adapter: Adapter) -> Checkpoint:
    """The model that PEFT computes from `base` and `adapter`.

    It may have more tokens than its base, and a head that is no longer its embedding.
    """
    family = FAMILIES[base.shape.architecture]
    changes = adapter.changes()
    with adapter.folder.named_in_errors():
        reloaded = _by_manifest_name(changes.reloaded, base)
        replaced = _by_manifest_name(changes.replaced, base)
        updates = _by_manifest_name(changes.updates, base)
        if not (reloaded or replaced or updates):
            raise CheckpointError("it changes nothing in the target's text model")

        for name in _VOCABULARY:
            module = name.removesuffix(".weight")
            if module in (adapter.config.modules_to_save or ()) and name not in replaced:
                raise CheckpointError(f"modules_to_save lists {module}, but its tensor is missing")

        tensors = base.tensors | reloaded
        if base.shape.tied_head:
            shared = reloaded.get(OUTPUT_HEAD, tensors[EMBEDDING])  # PEFT loads the head last
            tensors |= dict.fromkeys(_VOCABULARY, shared)
        tensors |= replaced
        for name, update in updates.items():
            _check_fits(name, update, tensors[name])
            tensors[name] = replace(tensors[name], update=update)

        tied = base.shape.tied_head and _alike(tensors[EMBEDDING], tensors[OUTPUT_HEAD])
        if tied:
            del tensors[OUTPUT_HEAD]
        rows = tensors[EMBEDDING].shape[:1] or (0,)
        shape = replace(base.shape, vocab=rows[0], tied_head=tied)
        manifest = family.manifest(shape)
        for name, tensor in tensors.items():
            if tensor.shape != manifest[name].shape:
                raise CheckpointError(
                    f"it was made for another target: {name} would have shape "
                    f"{list(tensor.shape)}, not {list(manifest[name].shape)}"
                )
    base_dtype = base.tensors[EMBEDDING].dtype
    return replace(base, shape=shape, tensors=tensors, manifest=manifest, base_dtype=base_dtype)


def _by_manifest_name(changes: Mapping[str, ChangeT], base: Checkpoint) -> dict[str, ChangeT]:
    """The changes to the text model. Those to modules that never run, such as an encoder's, go."""
    rename = FAMILIES[base.shape.architecture].renamer(base.shape)
    found = {}
    for stored_name, change in changes.items():
        if (name := rename(stored_name)) is None:
            continue
        if name in _VOCABULARY and base.shape.encoder:
            raise CheckpointError(
                f"changing {stored_name} is not implemented for an encoder-decoder target"
            )
        if name not in base.tensors and name != OUTPUT_HEAD:
            raise CheckpointError(f"it does not fit the target, which has no {stored_name}")
        found[name] = change
    return found


def _check_fits(name: str, update: LowRankUpdate, tensor: StoredTensor) -> None:
    if tensor.quantization:
        raise CheckpointError(
            f"it cannot be merged into the quantized {name}; use the unquantized target"
        )
    if update.shape != tensor.shape or (
        update.magnitude and update.magnitude.shape != tensor.shape[:1]
    ):
        raise CheckpointError(
            f"it was made for another target: its update of {name} has shape "
            f"{list(update.shape)}, not {list(tensor.shape)}"
        )


def _alike(embedding: StoredTensor, head: StoredTensor) -> bool:
    """Whether one matrix can still serve as both."""
    if embedding.update or head.update:
        return False
    if embedding == head:
        return True
    on_disk = all(each.file and each.file.exists() for each in (embedding, head))
    return on_disk and same_values(embedding, head)
