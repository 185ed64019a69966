"""A file per architecture."""

from dist_specdec.models.common.decoder import Decoder
from dist_specdec.models.encoder_decoder.model import SourceDecoder
from dist_specdec.models.gemma4.model import Gemma4
from dist_specdec.models.llama.model import Llama
from dist_specdec.models.nemotron_h.model import NemotronH

ARCHITECTURES: dict[str, type[Decoder]] = {
    "deepseek_v3": Llama,
    "deepseek_v32": Llama,
    "exaone_moe": Llama,
    "gemma4": Gemma4,
    "glm4_moe": Llama,
    "llama": Llama,
    "m2m_100": SourceDecoder,
    "mistral_large_3": Llama,
    "nemotron_h": NemotronH,
    "qwen3": Llama,
    "t5": SourceDecoder,
}
