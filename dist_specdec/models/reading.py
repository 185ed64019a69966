"""Reading a stand-alone language model of any supported family."""

from dataclasses import replace
from typing import Any

from dist_specdec.checkpoint.folder import Folder, match_tensors, naming
from dist_specdec.checkpoint.tensor_file import same_values
from dist_specdec.config.plan import Checkpoint, StoredTensor
from dist_specdec.config.shapes import ModelShape
from dist_specdec.models.common.config import section
from dist_specdec.models.common.mtp import Modules
from dist_specdec.models.deepseek import config as deepseek
from dist_specdec.models.exaone_moe import config as exaone_moe
from dist_specdec.models.gemma4 import config as gemma4
from dist_specdec.models.glm4_moe import config as glm4_moe
from dist_specdec.models.llama import config as llama
from dist_specdec.models.m2m_100 import config as m2m_100
from dist_specdec.models.mistral_large_3 import config as mistral_large_3
from dist_specdec.models.nemotron_h import config as nemotron_h
from dist_specdec.models.qwen3 import config as qwen3
from dist_specdec.models.t5 import config as t5

FAMILIES = {
    "deepseek_v3": deepseek,
    "deepseek_v32": deepseek,
    "exaone_moe": exaone_moe,
    "gemma4": gemma4,
    "gemma4_text": gemma4,
    "glm4_moe": glm4_moe,
    "llama": llama,
    "m2m_100": m2m_100,
    "mistral_large_3": mistral_large_3,
    "nemotron_h": nemotron_h,
    "qwen3": qwen3,
    "t5": t5,
}
_EMBEDDING, _OUTPUT = "embed_tokens.weight", "lm_head.weight"
_HEAD = "this is a draft head, not a language model; pass it as the draft"
_HEAD_KEYS = ("speculators_model_type", "eagle_config", "draft_vocab_size", "dflash_config")


def read_shape(folder: Folder) -> ModelShape:
    """From config.json alone, which costs no download of weights."""
    raw = folder.config()
    if any(map(raw.get, _HEAD_KEYS)) or raw.get("model_type") == "gemma4_assistant":
        raise folder.error(_HEAD)
    if (family := FAMILIES.get(str(raw.get("model_type")))) is None:
        raise folder.error(
            f"model_type {raw.get('model_type')!r} is not supported; "
            f"supported: {', '.join(FAMILIES)}"
        )
    folder.quantization()
    with naming(folder):
        shape: ModelShape = family.read_shape(raw)
    return shape


def read_decoder(folder: Folder) -> Checkpoint:
    raw, shape = folder.config(), read_shape(folder)
    family = FAMILIES[shape.architecture]
    with naming(folder):
        text, modules = section(raw, "text_config"), Modules(raw, shape)
    everything = folder.tensors()
    stored = {name: tensor for name, tensor in everything.items() if not modules.owns(name)}
    if any(name.startswith(("midlayer.", "eagle_linear.")) for name in stored):
        raise folder.error(_HEAD)
    stores_head = bool(_OUTPUT in stored and family.rename(_OUTPUT))
    called_tied = shape.tied_head
    if stores_head:  # fine-tuning can untie a head and leave the config as it was
        shape = replace(shape, tied_head=False)

    configs = [
        folder.json("generation_config.json", required=False) or family.GENERATION,
        raw,
        text,
    ]
    stop_ids = frozenset(token for each in configs for token in _ids(each.get("eos_token_id")))
    bos = [token for config in configs for token in _ids(config.get("bos_token_id"))]
    tensors = match_tensors(folder, stored, family.tensors(shape), family.rename)
    tied_copy = None
    if stores_head and called_tied and same_values(tensors[_OUTPUT], tensors[_EMBEDDING]):
        # Quantizers save a tied matrix under both names. The 31B's is 2.8 GB, so hold it once.
        tied_copy = tensors.pop(_OUTPUT)
        shape = replace(shape, tied_head=True)
    return Checkpoint(
        shape=shape,
        tensors=order_rows(shape, tensors),
        stop_ids=stop_ids,
        required_bos=bos[0] if bos and family.NEEDS_BOS else None,
        chat_template=family.chat_template(stop_ids),
        has_drafter=len(stored) < len(everything),
        tied_copy=tied_copy,
    )


def order_rows(shape: ModelShape, tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """A family has a `row_order` if its heads' features lie in another order than the kernels'."""
    if (order := getattr(FAMILIES[shape.architecture], "row_order", None)) is None:
        return tensors
    return {name: replace(each, row_order=order(shape, name)) for name, each in tensors.items()}


def _ids(value: Any) -> list[int]:
    return [each for each in (value if isinstance(value, list) else [value]) if type(each) is int]
