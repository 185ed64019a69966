"""The families of target models that the engine can run."""

from importlib import import_module

from dist_specdec.models.family import Family

_FOLDERS = (
    "deepseek",
    "exaone_moe",
    "gemma3",
    "gemma4",
    "glm4_moe",
    "llama",
    "m2m_100",
    "mistral",
    "mistral_large_3",
    "nemotron_h",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "smollm3",
    "t5",
)


def _family_in(folder: str) -> Family:
    return import_module(f"{__package__}.{folder}.config").FAMILY


# By `model_type`, which is also a shape's `architecture`.
FAMILIES: dict[str, Family] = {
    model_type: family for family in map(_family_in, _FOLDERS) for model_type in family.model_types
}
