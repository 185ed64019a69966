"""Configs to run with random weights: gemma4-31B with its EAGLE-3 head, and cut-down forms."""

import json
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from dist_specdec.config.options import load_options
from dist_specdec.config.plan import Plan
from dist_specdec.planning.planner import make_plan

PERIOD = 6  # five sliding layers, then a full one
# A quantization config for INT4 weights with 16-bit activations.
_W4A16 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {
        "all": {
            "targets": ["Linear"],
            "weights": {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32},
        }
    },
    "ignore": ["lm_head"],
}


@dataclass(frozen=True)
class Gemma:
    """The sizes of a Gemma 4 target with an EAGLE-3 drafter. The defaults are the 31B's."""

    layers: int = 60
    hidden: int = 5376
    heads: int = 32
    head_dim: int = 256
    window: int = 1024
    vocab: int = 262144
    int4: bool = False

    def plan(self, **options: Any) -> Plan:
        """A plan for the pair with random bf16 weights, under these engine options."""
        with TemporaryDirectory() as scratch:
            for role, config in (("target", self._target()), ("draft", self._drafter())):
                options[role] = Path(scratch, role)
                options[role].mkdir()
                (options[role] / "config.json").write_text(json.dumps(config))
            options |= {"load_format": "random", "dtype": "bfloat16", "prefix_cache": False}
            return make_plan(load_options(None, options), needs_tokenizer=False)

    def _sizes(self) -> dict[str, Any]:
        """The config keys that the target and the drafter share."""
        return {
            "vocab_size": self.vocab,
            "hidden_size": self.hidden,
            "intermediate_size": 4 * self.hidden,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.heads // 2,
            "head_dim": self.head_dim,
            "max_position_embeddings": 262144,
        }

    def _target(self) -> dict[str, Any]:
        kinds = ["sliding_attention"] * (PERIOD - 1) + ["full_attention"]
        full = {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25}
        return self._sizes() | {
            "model_type": "gemma4_text",
            "num_hidden_layers": self.layers,
            "layer_types": kinds * (self.layers // PERIOD),
            "sliding_window": self.window,
            "rope_parameters": {"sliding_attention": {"rope_theta": 1e4}, "full_attention": full},
            "attention_k_eq_v": True,
            "global_head_dim": 2 * self.head_dim,
            "num_global_key_value_heads": self.heads // 8,
            "final_logit_softcapping": 30.0,
            "quantization_config": _W4A16 if self.int4 else None,
        }

    def _drafter(self) -> dict[str, Any]:
        return {
            "speculators_model_type": "eagle3",
            "transformer_layer_config": self._sizes() | {"num_hidden_layers": 1, "rope_theta": 1e4},
            "draft_vocab_size": min(32000, self.vocab),
            "norm_before_residual": True,
        }
