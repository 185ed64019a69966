"""Reading a stand-alone language model of any family: a target, or a draft model."""

from dataclasses import replace
from typing import Any

from dist_specdec.checkpoint.adapter import Adapter
from dist_specdec.checkpoint.folder import Folder
from dist_specdec.checkpoint.matching import match_tensors
from dist_specdec.checkpoint.tensor_file import same_values
from dist_specdec.config.plan import Checkpoint
from dist_specdec.config.shapes import ModelShape
from dist_specdec.config.tensors import EMBEDDING, OUTPUT_HEAD
from dist_specdec.models.adapting import with_adapter
from dist_specdec.models.common.config import refuse_other_masks, section
from dist_specdec.models.common.mtp import MtpModules
from dist_specdec.models.registry import FAMILIES

# A draft head that is passed as a model would be refused anyway. These only improve the message.
_IS_A_DRAFT_HEAD = "this is a draft head, not a language model; pass it as the draft"
_DRAFT_HEAD_KEYS = ("speculators_model_type", "eagle_config", "draft_vocab_size", "dflash_config")
_DRAFT_HEAD_TENSORS = ("midlayer.", "eagle_linear.")


def read_shape(folder: Folder) -> ModelShape:
    """A model's shape, from its config alone, which costs no download of weights."""
    raw = folder.config()
    if any(map(raw.get, _DRAFT_HEAD_KEYS)) or str(raw.get("model_type")).endswith("_assistant"):
        raise folder.error(_IS_A_DRAFT_HEAD)
    if (family := FAMILIES.get(str(raw.get("model_type")))) is None:
        raise folder.error(
            f"model_type {raw.get('model_type')!r} is not supported; "
            f"supported: {', '.join(FAMILIES)}"
        )
    folder.quantization()  # refuses a scheme that is not implemented
    with folder.named_in_errors():
        refuse_other_masks(raw)
        return family.read_shape(raw)


def read_decoder(folder: Folder, adapter: Adapter | None = None) -> Checkpoint:
    """A model's checkpoint, with every tensor checked against its family's manifest."""
    raw = folder.config()
    shape = read_shape(folder)
    family = FAMILIES[shape.architecture]
    with folder.named_in_errors():
        text = section(raw, "text_config")
        modules = MtpModules(family.mtp, raw, shape)
    everything = folder.tensors()
    stored = {name: tensor for name, tensor in everything.items() if not modules.owns(name)}
    if any(name.startswith(_DRAFT_HEAD_TENSORS) for name in stored):
        raise folder.error(_IS_A_DRAFT_HEAD)
    stored_as = {family.rename(name): name for name in stored}
    called_tied = shape.tied_head
    if called_tied and OUTPUT_HEAD in stored_as and EMBEDDING not in stored_as:
        # Of tied tensors, safetensors' `save_model` keeps the first by the alphabet.
        stored[EMBEDDING] = stored.pop(stored_as.pop(OUTPUT_HEAD))
    stores_head = OUTPUT_HEAD in stored_as
    if stores_head:  # fine-tuning can untie a head and leave the config as it was
        shape = replace(shape, tied_head=False)

    configs = [
        folder.json("generation_config.json", required=False) or family.generation_config,
        raw,
        text,
    ]
    if adapter:
        configs.append(adapter.folder.json("generation_config.json", required=False))
    stop_ids = frozenset(
        token for each in configs for token in _token_ids(each.get("eos_token_id"))
    )
    bos = [token for config in configs for token in _token_ids(config.get("bos_token_id"))]
    tensors = match_tensors(folder, stored, family.manifest(shape), family.renamer(shape))
    tied_copy = None
    if stores_head and called_tied and same_values(tensors[OUTPUT_HEAD], tensors[EMBEDDING]):
        # Quantizers save a tied matrix under both names. The 31B's is 2.8 GB, so hold it once.
        tied_copy = tensors.pop(OUTPUT_HEAD)
        shape = replace(shape, tied_head=True)
    checkpoint = Checkpoint(
        shape=shape,
        tensors=tensors,
        manifest=family.manifest(shape),
        stop_ids=stop_ids,
        required_bos=bos[0] if bos and family.needs_bos else None,
        chat_template=family.chat_template(shape, stop_ids) if family.chat_template else None,
        has_drafter=len(stored) < len(everything),
        tied_copy=tied_copy,
    )
    if adapter is None or folder.random:
        return checkpoint
    if folder.in_mistrals_layout:  # its rows are not in the order that the adapter was trained on
        raise folder.error("an adapter needs a target in transformers' layout, with a config.json")
    return with_adapter(checkpoint, adapter)


def _token_ids(value: Any) -> list[int]:
    """The ids in a config value, which may be one id, a list or null."""
    return [each for each in (value if isinstance(value, list) else [value]) if type(each) is int]
