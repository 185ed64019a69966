"""What the engine should produce, from transformers and from cache-free loops."""

import copy

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb

from tests.builders import read_json, read_tensors

WHOLE_ROWS = {"logprobs": 1024, "ignore_eos": True}


def load(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model.eval().requires_grad_(False)


def logits(model, ids):
    return model(input_ids=torch.tensor([ids]), use_cache=False).logits[0]


def greedy(model, ids, count):
    ids = list(ids)
    for _ in range(count):
        ids.append(int(logits(model, ids)[-1].argmax()))
    return ids[-count:]


def assert_matches(result, model, tolerance=1e-3):
    """Each token is the model's greedy choice, and each reported log-probability is the model's."""
    rows = logits(model, result.prompt_token_ids + result.token_ids[:-1])
    rows = rows[-len(result.token_ids) :]
    assert result.token_ids == rows.argmax(-1).tolist()
    ids = torch.tensor([list(each.top) for each in result.logprobs])
    ours = torch.tensor([list(each.top.values()) for each in result.logprobs])
    torch.testing.assert_close(ours, rows.log_softmax(-1).gather(1, ids), rtol=0, atol=tolerance)


def chain_round(drafts, accepted):
    """A chain's entry in a trace."""
    return {"proposed": drafts, "accepted": accepted, "parents": list(range(-1, len(drafts) - 1))}


def proposals(result):
    """Each round's drafts, by the number of tokens, prompt included, that came before them."""
    known, found = len(result.prompt_token_ids) + 1, {}
    for each in result.trace:
        if each["proposed"]:
            found[known] = each["proposed"]
        known += each["accepted"] + 1
    assert found
    return found


class EagleHead:
    """EAGLE-3 with no cache: every draft recomputes all rows from the target's hidden states."""

    def __init__(self, folder, target, taps):
        config = read_json(folder / "config.json")
        self.config = LlamaConfig(**copy.deepcopy(config["transformer_layer_config"]))
        self.norm_before_residual = config.get("norm_before_residual", False)
        self.target, self.taps = target, taps
        stored = read_tensors(folder)
        self.offsets = stored.pop("d2t", None)
        self.weights = {
            "embed_tokens": target.get_input_embeddings().weight,
            "lm_head": target.get_output_embeddings().weight,
        }
        self.weights |= {n.split(".")[-2]: t.float() for n, t in stored.items() if n != "t2d"}

    def expected(self, result):
        """What `proposals(result)` should be."""
        ids = result.prompt_token_ids + result.token_ids
        states = self.target(input_ids=torch.tensor([ids]), output_hidden_states=True).hidden_states
        features = self._linear("fc", torch.cat([states[tap][0] for tap in self.taps], -1))
        return {
            known: self._chain(ids[1:known], features[: known - 1], len(drafts))
            for known, drafts in proposals(result).items()
        }

    def logits(self, committed, drafts):
        """The row that follows both, by the target's ids."""
        seen = self.target(input_ids=torch.tensor([committed]), output_hidden_states=True)
        taps = torch.cat([seen.hidden_states[tap][0, :-1] for tap in self.taps], -1)
        features = self._linear("fc", taps)
        for depth in range(len(drafts) + 1):
            state = self._layer(committed[1:] + drafts[:depth], features)[-1:]
            features = torch.cat([features, state])
        own = self._linear("lm_head", self._norm("norm", state))[0]
        ids = torch.arange(len(own)) + (0 if self.offsets is None else self.offsets)
        return torch.full([len(self.weights["embed_tokens"])], -torch.inf).index_put_([ids], own)

    def _chain(self, tokens, features, length):
        for _ in range(length):
            state = self._layer(tokens, features)[-1:]
            best = int(self._linear("lm_head", self._norm("norm", state)).argmax())
            tokens = [*tokens, best + (0 if self.offsets is None else int(self.offsets[best]))]
            features = torch.cat([features, state])
        return tokens[-length:]

    def _layer(self, tokens, features):
        normed = self._norm("hidden_norm", features)
        embedded = self._norm("input_layernorm", self.weights["embed_tokens"][tokens])
        x = torch.cat([embedded, normed], -1)[None]
        q, k, v = (
            self._linear(f"{name}_proj", x).unflatten(2, (-1, self.config.head_dim)).transpose(1, 2)
            for name in "qkv"
        )
        rotation = LlamaRotaryEmbedding(self.config)(x, torch.arange(len(tokens))[None])
        q, k = apply_rotary_pos_emb(q, k, *rotation)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = normed if self.norm_before_residual else features
        x = x + self._linear("o_proj", mixed[0].transpose(0, 1).flatten(1))
        y = self._norm("post_attention_layernorm", x)
        gated = F.silu(self._linear("gate_proj", y)) * self._linear("up_proj", y)
        return x + self._linear("down_proj", gated)

    def _linear(self, name, x):
        return F.linear(x, self.weights[name])

    def _norm(self, name, x):
        return F.rms_norm(x, x.shape[-1:], self.weights[name], self.config.rms_norm_eps)


def assert_reproduces(engine, cases):
    """expected.json's tokens and rounds. Only the length limit may shorten a chain."""
    requests = [{key: case[key] for key in ("prompt", "raw", "max_tokens")} for case in cases]
    for case, result in zip(cases, engine.generate_many(requests, trace=True), strict=True):
        assert result.prompt_token_ids == case["prompt_ids"]
        assert result.token_ids == case["token_ids"]
        rounds, emitted = [], 1
        for each in case["rounds"]:
            room = case["max_tokens"] - emitted - 1
            accepted = min(each["accepted"], room)
            rounds.append(chain_round(each["proposed"][:room], accepted))
            emitted += accepted + 1
        assert result.trace == rounds
