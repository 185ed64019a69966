"""Configs for random weights: gemma4-31B with each of its drafters, and cut-down forms."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from dist_specdec.config.options import load_options
from dist_specdec.config.plan import Plan
from dist_specdec.planning.planner import make_plan

DrafterName = Literal["eagle3", "assistant", "dflash"]
DRAFTERS: dict[DrafterName, str] = {
    "eagle3": "EAGLE-3",  # RedHatAI/gemma-4-31B-it-speculator.eagle3
    "assistant": "the assistant",  # google/gemma-4-31B-it-assistant
    "dflash": "DFlash",  # z-lab/gemma-4-31B-it-DFlash
}
PERIOD = 6  # five sliding layers, then a full one
_LAYERS = 60  # the 31B's
_DFLASH_READS = (1, 12, 23, 35, 46, 57)  # the layers of the 31B whose outputs DFlash reads
_NARROWEST = 32  # a drafter's head or hidden state is not scaled down past this width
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
    """The sizes of a Gemma 4 target, and which drafter goes with it. The defaults are the 31B's.

    The drafter has its published sizes beside the 31B, and shrinks with a smaller target.
    """

    layers: int = _LAYERS
    hidden: int = 5376
    heads: int = 32
    head_dim: int = 256
    window: int = 1024
    vocab: int = 262144
    int4: bool = False
    tied: bool = True  # the output head is the embedding
    drafter: DrafterName = "eagle3"
    experts: int = 0  # beside each MLP, as in the 26B. A row chooses a quarter of them

    def plan(self, **options: Any) -> Plan:
        """A plan for the pair with random bf16 weights, under these engine options."""
        return self.plan_with_each([self.drafter], **options)

    def plan_with_each(self, drafters: Sequence[DrafterName], **options: Any) -> Plan:
        """Like `plan`, with a variant for each of these drafters. They share the target."""
        options |= {"load_format": "random", "dtype": "bfloat16", "prefix_cache": False}
        plans = []
        with TemporaryDirectory() as scratch:
            for drafter in drafters:
                folders = replace(self, drafter=drafter).write_configs(Path(scratch))
                checked = load_options(None, options | folders)
                plans.append(make_plan(checked, needs_tokenizer=False))
        return replace(plans[0], alternatives=tuple(plans[1:]))

    def write_configs(self, folder: Path) -> dict[str, Path]:
        """Write both configs in folders under this one, and return the options that name those."""
        folders = {"target": folder / "target", "draft": folder / self.drafter}
        for role, config in (("target", self._target()), ("draft", self._drafter())):
            folders[role].mkdir(exist_ok=True)
            (folders[role] / "config.json").write_text(json.dumps(config))
        return folders

    def _sizes(self) -> dict[str, Any]:
        """The config keys that each drafter's config starts from."""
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
        full = {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25}
        return self._sizes() | {
            "model_type": "gemma4_text",
            "num_hidden_layers": self.layers,
            "layer_types": _one_period(PERIOD) * (self.layers // PERIOD),
            "sliding_window": self.window,
            "rope_parameters": {"sliding_attention": {"rope_theta": 1e4}, "full_attention": full},
            "attention_k_eq_v": True,
            "tie_word_embeddings": self.tied,
            "global_head_dim": 2 * self.head_dim,
            "num_global_key_value_heads": self.heads // 8,
            "final_logit_softcapping": 30.0,
            "quantization_config": _W4A16 if self.int4 else None,
            "enable_moe_block": bool(self.experts),
            "num_experts": self.experts,
            "top_k_experts": self.experts // 4,
            "moe_intermediate_size": 11 * self.hidden // 16,  # the 26B's 704, at a width of 1,024
        }

    def _drafter(self) -> dict[str, Any]:
        configs = {"eagle3": self._eagle3, "assistant": self._assistant, "dflash": self._dflash}
        return configs[self.drafter]()

    def _eagle3(self) -> dict[str, Any]:
        """One layer of the target's sizes, and a vocabulary of the commonest tokens."""
        return {
            "speculators_model_type": "eagle3",
            "transformer_layer_config": self._sizes() | {"num_hidden_layers": 1, "rope_theta": 1e4},
            "draft_vocab_size": min(32000, self.vocab),
            "norm_before_residual": True,
        }

    def _assistant(self) -> dict[str, Any]:
        """Four narrow layers with the target's heads, which read the target's KV cache."""
        power_of_two = 1 << (self.hidden.bit_length() - 1)
        hidden = max(power_of_two // 4, _NARROWEST)  # 1,024 beside the 31B
        text = replace(self, experts=0)._target() | {
            "hidden_size": hidden,
            "intermediate_size": 8 * hidden,
            "num_hidden_layers": 4,
            "layer_types": _one_period(4),
            "quantization_config": None,
        }
        return {
            "model_type": "gemma4_assistant",
            "backbone_hidden_size": self.hidden,
            "text_config": text,
        }

    def _dflash(self) -> dict[str, Any]:
        """Five Qwen3 layers that draft a block of 16 rows at once, with the target's head."""
        reads = {layer * (self.layers - 1) // (_LAYERS - 1) for layer in _DFLASH_READS}
        return self._sizes() | {
            "model_type": "qwen3",
            "block_size": 16,
            "dflash_config": {"mask_token_id": 4, "target_layer_ids": sorted(reads)},
            "intermediate_size": 2 * self.hidden,
            "num_attention_heads": 2 * self.heads,
            "num_key_value_heads": self.heads // 4,
            "head_dim": max(self.head_dim // 2, _NARROWEST),
            "num_hidden_layers": 5,
            "layer_types": _one_period(5),
            "use_sliding_window": True,
            "sliding_window": 2 * self.window,
            "rope_theta": 1e6,
            "final_logit_softcapping": 30.0,
        }


def _one_period(layers: int) -> list[str]:
    """The types of so many layers, of which all but the last slide."""
    return ["sliding_attention"] * (layers - 1) + ["full_attention"]
