"""Small random models with MTP modules, saved as their publishers save them, and their oracles."""

import copy
import shutil
import tempfile
from functools import cache, cached_property
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

from tests.builders import edit_json, read_tensors
from tests.models import latent_models as latent
from tests.models import oracles
from tests.support import CHECKPOINTS, GEMMA

TRAINED = CHECKPOINTS / "glm4-moe-tiny"
_GQA = {
    "vocab_size": 1024,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
}
_ROUTER = {"num_experts_per_tok": 2, "moe_intermediate_size": 24, "routed_scaling_factor": 1.7}
_ROUTER |= {"n_group": 3, "topk_group": 2}
_LAYERS = {"num_hidden_layers": 3, "rms_norm_eps": 0.01, "rope_theta": 500.0}
_DEEPSEEK = latent.SIZES | latent.EXPERTS | latent.DEEPSEEK_ROPE | {"num_hidden_layers": 2}
FAMILIES = {
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v32": _DEEPSEEK | latent.INDEXER,
    "exaone_moe": {**_GQA, **_ROUTER, **_LAYERS, "num_experts": 6, "num_shared_experts": 2}
    | {"sliding_window": 12, "sliding_window_pattern": 2},
    "glm4_moe": {**_GQA, **_ROUTER, **_LAYERS, "n_routed_experts": 6}
    | {"attention_bias": True, "use_qk_norm": True},
    "nemotron_h": {**_GQA, **_ROUTER, "n_routed_experts": 6, "moe_latent_size": 32}
    | {"moe_shared_expert_intermediate_size": 40, "hybrid_override_pattern": "ME*M-"}
    | {"mamba_num_heads": 6, "mamba_head_dim": 8, "n_groups": 3, "ssm_state_size": 12}
    | {"layer_norm_epsilon": 0.01, "chunk_size": 16},
}
_EXAONE_WINDOWS = [0, 9, 0]
_EXAONE_KINDS = ["sliding_attention" if size else "full_attention" for size in _EXAONE_WINDOWS]


def _model(family, changes, seed):
    sizes = copy.deepcopy(FAMILIES[family] | changes)
    config = AutoConfig.for_model(family, **sizes, eos_token_id=None)
    model = latent.perturbed(lambda: AutoModelForCausalLM.from_config(config), seed)
    for name, weight in model.named_parameters():
        if name.endswith(("conv1d.weight", ".D")):
            weight *= 4
        elif name.endswith("A_log"):  # so that some heads remember dozens of rows
            weight -= torch.linspace(0, 4, len(weight))
    return model


def _saved(model):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return read_tensors(Path(folder))


class Family:
    """`blocks[k]` is module k's layers and last norm, as a transformers model of their own."""

    def __init__(self, folder, family, modules=0, **changes):
        self.folder, self.family = folder, family
        self.target = _model(family, changes, 0)
        self.target.save_pretrained(folder)
        shutil.copyfile(GEMMA / "tokenizer.json", folder / "tokenizer.json")
        self.blocks = [_model(family, changes | self._block(k), 1 + k) for k in range(modules)]
        seeded = {"generator": torch.Generator().manual_seed(0)}
        self.inputs = [
            (*(0.5 + torch.rand(2, 64, **seeded)), 0.15 * torch.randn(64, 128, **seeded))
            for _ in range(modules)
        ]
        config = {"num_nextn_predict_layers": modules}
        if family == "exaone_moe" and modules:  # its modules share all but their layers
            self.inputs = self.inputs[:1] * modules
            for block in self.blocks:
                block.model.norm.weight.copy_(self.blocks[0].model.norm.weight)
            config |= {"mtp_layer_types": _EXAONE_KINDS, "mtp_sliding_windows": _EXAONE_WINDOWS}
            config = config if modules > 1 else {}
        self.stored = read_tensors(folder)
        for index in range(modules):
            self.stored |= self._tensors(index)
        save_file({n: t.clone() for n, t in self.stored.items()}, folder / "model.safetensors")
        edit_json(folder / "config.json", config)

    def _block(self, index):
        if self.family == "nemotron_h":
            return {"hybrid_override_pattern": "*E"}
        if self.family != "exaone_moe":
            return {"num_hidden_layers": 1, "first_k_dense_replace": 0}
        return {"num_hidden_layers": 1, "layer_types": [_EXAONE_KINDS[index]], "sliding_window": 9}

    def _tensors(self, index):
        block, inputs, copies = _saved(self.blocks[index]), ("enorm", "hnorm", "eh_proj"), {}
        if self.family == "nemotron_h":
            first, last = f"mtp.layers.{2 * index}.", f"mtp.layers.{2 * index + 1}."
            moves = {"backbone.layers.0.": first, "backbone.layers.1.": last}
            moves["backbone.norm_f."] = f"{last}final_layernorm."
        elif self.family == "exaone_moe":
            first, inputs = "mtp.", ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc")
            moves = {"model.layers.0.": f"mtp.layers.{index}.", "model.norm.": "mtp.norm."}
        else:
            first = f"model.layers.{self.target.config.num_hidden_layers + index}."
            moves = {"model.layers.0.": first, "model.norm.": f"{first}shared_head.norm."}
            copies[f"{first}embed_tokens.weight"] = self.stored["model.embed_tokens.weight"]
            copies[f"{first}shared_head.head.weight"] = self.stored["lm_head.weight"]
        found = {f"{first}{n}.weight": t for n, t in zip(inputs, self.inputs[index], strict=True)}
        for old, new in moves.items():
            found |= {n.replace(old, new): t for n, t in block.items() if n.startswith(old)}
        return found | copies

    def _run(self, index, states, tokens):
        token_norm, state_norm, mix = self.inputs[index]
        embedded = self.target.get_input_embeddings()(tokens)
        pairs = (embedded, token_norm), (states, state_norm)
        x = torch.cat([F.rms_norm(part, [64], weight, 0.01) for part, weight in pairs], -1)
        return self.blocks[index].model(inputs_embeds=x @ mix.T, use_cache=False).last_hidden_state

    @cached_property
    def oracle(self):
        if self.family in ("deepseek_v3", "glm4_moe"):
            return transformers_oracle(self.folder)
        return Oracle(self.target, self._run, len(self.blocks))


class Oracle:
    """Keeps no cache: each round runs the target and the modules over the whole text."""

    def __init__(self, target, run, modules):
        self.target, self._run, self._modules = target, run, modules

    def repeated(self, committed, drafts):
        ids, states = self._begin(committed, drafts)
        for _ in drafts:
            newest = self._run(0, states, ids[:, 1 : 1 + states.shape[1]])[:, -1:]
            states = torch.cat([states, newest], 1)
        return self.target.lm_head(states[0, -len(drafts) :])

    def per_depth(self, committed, drafts):
        (ids, states), rows = self._begin(committed, drafts), []
        for depth in range(len(drafts)):
            tokens = ids[:, 1 + depth : len(committed) + depth]
            states = self._run(depth % self._modules, states, tokens)
            rows.append(states[0, -1])
        return self.target.lm_head(torch.stack(rows))

    def _begin(self, committed, drafts):
        seen = self.target.model(torch.tensor([committed[:-1]]), use_cache=False)
        return torch.tensor([committed + drafts]), seen.last_hidden_state


def transformers_oracle(folder):
    """transformers' own MTP modules, read from the files."""
    target = oracles.load(folder)
    first, count = target.config.num_hidden_layers, target.config.num_mtp_layers
    patterns = [rf"model\.layers\.{first + index}\..*" for index in range(count)]
    target._keys_to_ignore_on_load_unexpected = patterns
    mtp = MtpModel.from_pretrained(target).eval().requires_grad_(False)

    def run(index, states, tokens):
        positions = torch.arange(tokens.shape[1])[None]
        return mtp.forward_layer(index, states, positions, None, input_ids=tokens)

    return Oracle(target, run, count)


def family_maker(tmp_path_factory):
    """For a fixture: each checkpoint is built once."""

    @cache
    def make(family, modules):
        return Family(tmp_path_factory.mktemp(family), family, modules)

    return make
