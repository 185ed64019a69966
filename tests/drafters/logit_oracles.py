"""The logits that an assistant or a DFlash drafter should give, and a way to see the engine's."""

import importlib.util

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, Qwen3Config

from tests.builders import read_json, read_tensors
from tests.models.oracles import chain_round, proposals
from tests.support import CHECKPOINTS, skip_unless

ASSISTANT = CHECKPOINTS / "gemma4-tiny-assistant"
DFLASH = CHECKPOINTS / "gemma4-tiny-dflash"
TRACED = {"max_tokens": 40, "ignore_eos": True, "trace": True}


def import_dflash():
    skip_unless(importlib.util.find_spec("dflash"), "dflash is missing; run launch/setup dev")
    return importlib.import_module("dflash.model")


class Oracle:
    """Keeps no cache between rounds: each is computed from one pass of the target over the text."""

    target_ids = None  # of the logits' columns, if they are not the whole vocabulary

    def __init__(self, target):
        self.target = target

    def read(self, ids):
        return self.target(
            input_ids=torch.tensor([ids]),
            use_cache=False,
            output_hidden_states=True,
            return_shared_kv_states=True,
        )

    def logits(self, seen, ids, count, drafts=None):
        """`[count, vocab]` after `ids`. A chain goes on from `drafts`, or else greedily."""
        raise NotImplementedError

    def choose(self, scores):
        best = scores.argmax(-1)
        return (best if self.target_ids is None else self.target_ids[best]).tolist()

    def rounds(self, prompt, output, chain):
        """The trace of a greedy run, given the target's output."""
        ids, known, trace = prompt + output, len(prompt) + 1, []
        seen = self.read(ids)
        while known < len(ids):
            count = min(chain, len(ids) - known - 1)
            drafts = self.choose(self.logits(seen, ids[:known], count)) if count else []
            accepted = next((i for i, t in enumerate(drafts) if t != ids[known + i]), count)
            trace.append(chain_round(drafts, accepted))
            known += accepted + 1
        return trace


class AssistantOracle(Oracle):
    def __init__(self, folder, target):
        super().__init__(target)
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self.model = model.eval().requires_grad_(False)
        self.tap, self.embed = -1, target.get_input_embeddings()

    def logits(self, seen, ids, count, drafts=None):
        # A sliding cache holds the window of the newest token, whose own row is not there yet.
        newest, window = len(ids) - 1, self.model.config.text_config.sliding_window
        starts = {"full_attention": 0, "sliding_attention": max(0, newest - window + 1)}
        shared = {
            kind: tuple(part[:, :, start:newest] for part in seen.shared_kv_states[kind])
            for kind, start in starts.items()
        }
        token, state, rows = ids[-1], seen.hidden_states[self.tap][:, newest - 1 : newest], []
        for depth in range(count):
            step = self.model(
                inputs_embeds=torch.cat([self.embed(torch.tensor([[token]])), state], -1),
                position_ids=torch.tensor([[newest]]),
                shared_kv_states=shared,
            )
            row = step.logits[0, 0]
            if self.model.config.use_ordered_embeddings:  # its filler is the least of all logits
                row = row.masked_fill(row == row.min(), -torch.inf)
            rows.append(row)
            token = drafts[depth] if drafts else int(rows[-1].argmax())
            state = step.last_hidden_state
        return torch.stack(rows)


class ZLabOracle(Oracle):
    """The `dflash` package's model, fed as its MLX loop feeds it.

    That calls the target's embedding module, so Gemma's scale applies. Its PyTorch loop, which is
    not meant for Gemma, reads the bare table.
    """

    def __init__(self, folder, target):
        super().__init__(target)
        self.dflash = import_dflash()
        model = self.dflash.DFlashDraftModel.from_pretrained(folder, dtype=torch.float32)
        self.model = model.eval().requires_grad_(False)

    def logits(self, seen, ids, count, drafts=None):
        model, newest = self.model, len(ids) - 1
        block = torch.tensor([[ids[-1]] + [model.mask_token_id] * (model.block_size - 1)])
        scale = self.dflash._draft_value(model.config, "input_embedding_scale", 1.0)
        taps = self.dflash.extract_context_feature(seen.hidden_states, model.target_layer_ids)
        hidden = model(
            position_ids=torch.arange(newest + model.block_size)[None],
            noise_embedding=self.target.get_input_embeddings()(block) * scale,
            target_hidden=taps[:, :newest],
        )
        return model.compute_logits(hidden, self.target.lm_head)[0, 1 : 1 + count]


class SpeculatorsOracle(Oracle):
    """A loop over the same layers, wired and masked from a speculators config."""

    def __init__(self, folder, target):
        super().__init__(target)
        self.config, stored = read_json(folder / "config.json"), read_tensors(folder)
        self.embedding = stored.pop("embed_tokens.weight", target.lm_head.weight).float()
        self.head = stored.pop("lm_head.weight", target.lm_head.weight).float()
        if stored.pop("t2d", None) is not None:
            self.target_ids = torch.arange(len(self.head)) + stored.pop("d2t")
        self.taps = self.config["aux_hidden_state_layer_ids"]
        layers = self.config["transformer_layer_config"] | {"model_type": "qwen3"}
        config = Qwen3Config(**layers, num_target_layers=12, target_layer_ids=self.taps)
        self.model = import_dflash().DFlashDraftModel(config).eval().requires_grad_(False)
        self.model.load_state_dict(stored)

    def logits(self, seen, ids, count, drafts=None):
        model, config, newest = self.model, self.config, len(ids) - 1
        taps = torch.cat([seen.hidden_states[tap][:, :newest] for tap in self.taps], -1)
        context = model.hidden_norm(model.fc(taps))
        x = self.embedding[[ids[-1]] + [config["mask_token_id"]] * (config["block_size"] - 1)][None]
        keys = torch.arange(newest + config["block_size"])
        age, rotation = keys[newest:, None] - keys, model.rotary_emb(x, keys[None])
        for layer in model.layers:
            visible = torch.ones_like(age, dtype=torch.bool)
            if window := layer.self_attn.sliding_window:
                ordered = (age >= 0) | config["sliding_window_non_causal"]
                visible = ordered & (keys >= newest - window)  # the same start for every row
            x = layer(context, x, visible[None, None], position_embeddings=rotation)
        first = 0 if config["sample_from_anchor"] else 1
        return F.linear(model.norm(x), self.head)[0, first : first + count]


def assert_logits_match(found, result, oracle, greedy=True):
    """Returns the oracle's logits, by the number of tokens before each round."""
    ids, expected = result.prompt_token_ids + result.token_ids, {}
    seen = oracle.read(ids)
    for known, drafts in proposals(result).items():
        ours = torch.stack([found[tuple(ids[:known]), depth] for depth in range(len(drafts))])
        expected[known] = oracle.logits(seen, ids[:known], len(drafts), drafts)
        torch.testing.assert_close(ours, expected[known], rtol=0, atol=1e-3)
        assert not greedy or drafts == oracle.choose(ours)
    return expected


def assert_ten_rounds_with_rejections(result):
    assert sum(each["accepted"] < len(each["proposed"]) for each in result.trace) >= 10


def tokens_a_round(traces):
    accepted = [each["accepted"] for trace in traces for each in trace]
    return 1 + sum(accepted) / len(accepted)
