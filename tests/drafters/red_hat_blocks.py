"""Configs with the published shapes of RedHatAI/gemma-4-31B-it-speculator.dspark and .dflash2."""

from dataclasses import dataclass

from dist_specdec.tools.gpu_check.models import Gemma

TAPS = {"dspark": (1, 17, 29, 47, 58), "dflash2": (1, 17, 29, 47, 59)}


@dataclass(frozen=True)
class GemmaWithBlocks(Gemma):
    """The 31B, whose `drafter` may also be one of those two."""

    draft_vocab: int = 32000  # DSpark's

    def _drafter(self):
        if self.drafter not in TAPS:
            return super()._drafter()
        layers = self._sizes() | {"model_type": "qwen3", "num_hidden_layers": 5, "rope_theta": 1e4}
        layers |= {"layer_types": ["sliding_attention"] * 5, "sliding_window": 2048}
        taps = TAPS[self.drafter] if self.layers == Gemma.layers else range(5)
        return {
            "speculators_model_type": self.drafter,
            "transformer_layer_config": layers,
            "aux_hidden_state_layer_ids": list(taps),
            "block_size": 8,
            "mask_token_id": 4,
            "sample_from_anchor": False,
            "draft_vocab_size": self.draft_vocab if self.drafter == "dspark" else self.vocab,
        }
