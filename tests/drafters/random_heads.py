"""Random EAGLE-3 heads of transformers' modules, which run with no cache and save themselves."""

import json
from dataclasses import dataclass, field

import torch
from safetensors.torch import save_file
from torch import nn
from transformers import LlamaConfig, Qwen3Config
from transformers.models.llama.modeling_llama import (
    LlamaDecoderLayer,
    LlamaRMSNorm,
    LlamaRotaryEmbedding,
)
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer

VOCAB, TARGET_WIDTH = 1024, 64
SIZES = {
    "model_type": "llama",
    "vocab_size": VOCAB,
    "hidden_size": TARGET_WIDTH,
    "intermediate_size": 75,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "rms_norm_eps": 0.01,  # large, so that a norm does not hide the scale of its input
    "rope_theta": 500.0,
}


@dataclass
class Design:
    """What a head computes, stated apart from the config that is meant to describe it."""

    taps: tuple = (2, 4, 5)  # indices into transformers' `hidden_states`
    layer: dict = field(default_factory=dict)  # changes to `SIZES`
    fused: int = 1
    later_norm: str = "hidden_norm"  # the first norm of a layer that is not fused
    extras: tuple = ()  # of input_norm, fc_norm, fc_bias, no_fc, eh_proj, eh_proj_bias
    normed_residual: bool = False
    normed_carry: bool = False
    rows: int | None = 300  # None borrows the target's head
    own_embedding: bool = False
    embedding_scale: float = 1.0


class RandomHead(nn.Module):
    def __init__(self, design, target):
        super().__init__()
        self.design, self._target = design, [target]  # in a list, to keep it out of the state
        self.sizes = SIZES | design.layer
        qwen = self.sizes["model_type"] == "qwen3"
        sizes = {key: value for key, value in self.sizes.items() if key != "model_type"}
        self.config = (Qwen3Config if qwen else LlamaConfig)(**sizes, attn_implementation="eager")
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(0)
            self._build(Qwen3DecoderLayer if qwen else LlamaDecoderLayer)
            for name, weight in self.named_parameters():
                if "norm" in name:
                    weight.uniform_(0.5, 1.5)
                else:
                    weight.normal_(0, 0.5 if name.endswith("bias") else 0.15)
        self.requires_grad_(False)

    def _build(self, layer_class):
        design, config, hidden = self.design, self.config, self.config.hidden_size

        def norm(width):
            return LlamaRMSNorm(width, config.rms_norm_eps)

        self.layers = nn.ModuleList(layer_class(config, n) for n in range(config.num_hidden_layers))
        for layer in self.layers[: design.fused]:
            layer.hidden_norm = norm(hidden)
            for name in ("q_proj", "k_proj", "v_proj"):
                outputs = getattr(layer.self_attn, name).out_features
                setattr(
                    layer.self_attn, name, nn.Linear(2 * hidden, outputs, config.attention_bias)
                )
        self.norm, self.rotary = norm(hidden), LlamaRotaryEmbedding(config)
        tapped = len(design.taps) * TARGET_WIDTH
        if "no_fc" not in design.extras:
            self.fc = nn.Linear(tapped, hidden, "fc_bias" in design.extras)
        if "input_norm" in design.extras:
            self.input_norm = norm(tapped)
        if "fc_norm" in design.extras:
            self.fc_norm = nn.ModuleList(norm(TARGET_WIDTH) for _ in design.taps)
        if "eh_proj" in design.extras:
            self.enorm = norm(hidden)
            self.eh_proj = nn.Linear(2 * hidden, hidden, "eh_proj_bias" in design.extras)
        if design.own_embedding:
            self.embed_tokens = nn.Embedding(VOCAB, hidden)
        if design.rows:
            self.lm_head = nn.Linear(hidden, design.rows, False)
        self.ids = torch.randperm(VOCAB)[: design.rows].sort().values

    def tensors(self, prefix):
        """`prefix` is that of layer `{}`."""
        stored = {}
        for name, tensor in self.state_dict().items():
            if name.startswith("layers."):
                _, index, name = name.split(".", 2)
                if int(index) >= self.design.fused:
                    name = name.replace("input_layernorm", self.design.later_norm)
                name = prefix.format(index) + name
            stored[name] = tensor
        if len(self.ids) < VOCAB:
            stored["d2t"] = self.ids - torch.arange(len(self.ids))
            stored["t2d"] = torch.isin(torch.arange(VOCAB), self.ids)
        return stored

    def save(self, folder, config, prefix):
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        save_file(self.tensors(prefix), folder / "model.safetensors")
        return folder

    def oracle(self, ids):
        """For `assert_logits_match`, on any prefix of `ids`."""
        target = self._target[0]
        states = target(input_ids=torch.tensor([ids]), output_hidden_states=True).hidden_states
        taps = [states[tap][0] for tap in self.design.taps]
        if hasattr(self, "fc_norm"):
            taps = [norm(tap) for norm, tap in zip(self.fc_norm, taps, strict=True)]
        features = torch.cat(taps, -1)
        for name in ("input_norm", "fc"):
            features = getattr(self, name, nn.Identity())(features)

        def chain(committed, drafts):
            tokens, inputs = committed[1:], features[: len(committed) - 1]
            logits = torch.full([len(drafts), VOCAB], -torch.inf)
            for depth, draft in enumerate(drafts):
                state = self._stack(tokens, inputs[None])[0, -1:]
                logits[depth, self.ids] = getattr(self, "lm_head", target.lm_head)(self.norm(state))
                carried = self.norm(state) if self.design.normed_carry else state
                tokens, inputs = [*tokens, draft], torch.cat([inputs, carried])
            return logits

        return chain

    def _stack(self, tokens, x):
        table = getattr(self, "embed_tokens", self._target[0].get_input_embeddings())
        embedded = table(torch.tensor([tokens])) * self.design.embedding_scale
        if hasattr(self, "eh_proj"):
            x = self.eh_proj(torch.cat([self.enorm(embedded), x], -1))
        positions = torch.arange(len(tokens))
        rotation, age = self.rotary(x, positions[None]), positions[:, None] - positions
        kinds = self.sizes.get("layer_types") or ["full_attention"] * len(self.layers)
        for layer, kind in zip(self.layers, kinds, strict=True):
            window = self.sizes["sliding_window"] if kind == "sliding_attention" else len(tokens)
            mask = torch.where((age >= 0) & (age < window), 0.0, -torch.inf)[None, None]
            if not hasattr(layer, "hidden_norm"):
                x = layer(x, attention_mask=mask, position_embeddings=rotation)
                continue
            normed = layer.hidden_norm(x)
            both = torch.cat([layer.input_layernorm(embedded), normed], -1)
            attended = layer.self_attn(both, position_embeddings=rotation, attention_mask=mask)[0]
            x = (normed if self.design.normed_residual else x) + attended
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        return x
