"""A file per architecture."""

from dist_specdec.models.decoder import Decoder
from dist_specdec.models.gemma4 import Gemma4
from dist_specdec.models.llama import Llama

ARCHITECTURES: dict[str, type[Decoder]] = {
    "deepseek_v3": Llama,
    "deepseek_v32": Llama,
    "gemma4": Gemma4,
    "llama": Llama,
    "mistral_large_3": Llama,
    "qwen3": Llama,
}
