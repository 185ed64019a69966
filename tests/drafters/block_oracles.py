"""Small DSpark and DFlash 2 checkpoints for gemma4-tiny, each with an oracle for its logits.

Qwen3 layers are those of the trained DFlash drafter, so that some drafts are accepted. All that a
method adds to them is random. The oracles keep no KV, and are told which drafts were chosen.
"""

import importlib.util
import json
import sys
from functools import cache
from types import SimpleNamespace
from unittest import mock

import torch
from safetensors.torch import save_file
from transformers import Gemma4TextConfig, Gemma4TextModel, Qwen3Config

from tests.builders import read_json, read_tensors
from tests.drafters.logit_oracles import DFLASH, Oracle, import_dflash
from tests.support import GEMMA, skip_unless

HIDDEN, VOCAB, RANK, MASK = 96, 1024, 24, 4
OUTPUTS, INPUTS = [1, 5, 9], [2, 6, 10]  # the same taps, in the two ways of counting
LAYERS = {
    key: value
    for key, value in read_json(DFLASH / "config.json").items()
    if key not in ("architectures", "block_size", "dflash_config", "final_logit_softcapping")
}
FULL_LAYERS = LAYERS | {"layer_types": ["full_attention"] * 3, "use_sliding_window": False}


@cache
def import_speculators():
    """The package, less the data loader that would need its training dependencies."""
    found = importlib.util.find_spec("speculators")
    skip_unless(found, "speculators is missing; run launch/setup dev")
    sys.modules["speculators.train.data"] = SimpleNamespace(BatchType=dict)
    with mock.patch("torch.compile", lambda function, **_: function):
        return importlib.import_module("speculators")


def randomised(model, trained=()):
    """The model with these `trained` tensors, and with no other at a neutral value."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.eval().requires_grad_(False).state_dict().items():
        if name in trained:
            tensor.copy_(trained[name])
        elif tensor.is_floating_point():
            noise = torch.randn(tensor.shape, generator=generator)
            if "base_kernel" in name:  # near enough to the identity to keep the layers of use
                tensor.copy_(0.05 * noise)[:, 0] += 1
            elif "norm" in name or "layer_scalar" in name:
                tensor.copy_(1 + 0.2 * noise)
            else:
                gain = 0.05 if "kernel_projection" in name else 3 if "codebook" in name else 1.5
                tensor.copy_(gain * noise / tensor.shape[-1] ** 0.5)
    return model


def write(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: t.clone() for name, t in tensors.items()}, folder / "model.safetensors")


def scattered(ids, scores):
    """Rows over the whole vocabulary, with -inf for the tokens that have no score."""
    return torch.full((len(scores), VOCAB), -torch.inf).scatter(1, ids.expand_as(scores), scores)


class BlockOracle(Oracle):
    """A checkpoint in `folder`, and the code of its authors."""

    def after(self, seen, ids, drafts):
        """`[1 + len(drafts), vocab]`: the logits after `ids`, and then after each draft."""
        raise NotImplementedError

    def taps(self, seen, ids):
        """The target's states for all but the newest token."""
        return torch.cat([seen.hidden_states[tap][:, : len(ids) - 1] for tap in INPUTS], -1)


class Speculators(BlockOracle):
    """A model that the speculators package makes, saves and runs as it does in training."""

    def __init__(self, folder, target, name, kept=None, **keys):
        """`kept` masks the tokens of a smaller draft vocabulary."""
        super().__init__(target)
        package = import_speculators()
        config = getattr(package, f"{name}SpeculatorConfig")(
            transformer_layer_config=Qwen3Config(**LAYERS, attn_implementation="eager"),
            draft_vocab_size=VOCAB if kept is None else int(kept.sum()),
            aux_hidden_state_layer_ids=INPUTS,
            mask_token_id=MASK,
            speculators_config={
                "algorithm": name.lower(),
                "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 7}],
                "default_proposal_method": "greedy",
                "verifier": {"name_or_path": str(GEMMA), "architectures": []},
            },
            **keys,
        )
        table = target.lm_head.weight
        self.ids = torch.arange(VOCAB) if kept is None else kept.nonzero().flatten()
        trained = read_tensors(DFLASH) | {
            "embed_tokens.weight": table,
            "lm_head.weight": table[self.ids],
        }
        if kept is not None:
            trained |= {"t2d": kept, "d2t": self.ids - torch.arange(len(self.ids))}
        self.model = randomised(getattr(package, f"{name}DraftModel")(config), trained)
        self.model.save_pretrained(folder)
        self.first_row = 0 if config.sample_from_anchor else 1

    def training_batch(self, seen, ids, drafts):
        """One document that goes on with the drafts, and whose only anchor is the newest token."""
        tokens = torch.tensor([ids + drafts + [0] * self.model.block_size])
        taps = torch.zeros(*tokens.shape, len(INPUTS) * HIDDEN)
        taps[:, : len(ids) - 1] = self.taps(seen, ids)
        return {
            "hidden_states": taps,
            "input_ids": tokens,
            "loss_mask": (torch.arange(tokens.shape[1]) == len(ids) - 1)[None],
            "verifier_last_hidden_states": torch.zeros(*tokens.shape, HIDDEN),
            "document_ids": torch.zeros_like(tokens),
            "max_anchors": 1,
        }


class SpeculatorsDSpark(Speculators):
    def __init__(self, folder, target, kept=None, **keys):
        super().__init__(folder, target, "DSpark", kept, **{"markov_rank": RANK} | keys)

    def after(self, seen, ids, drafts):
        losses = "speculators.models.dspark.core.compute_metrics"
        with mock.patch(losses, return_value=(0, {})) as given:
            self.model(**self.training_batch(seen, ids, drafts))
        logits = given.call_args.args[0][0]
        return scattered(self.ids, logits[self.first_row :][: 1 + len(drafts)])


class SpeculatorsDFlash2(Speculators):
    def __init__(self, folder, target, **keys):
        super().__init__(folder, target, "DFlash2", **{"selector_rank": RANK} | keys)

    def after(self, seen, ids, drafts):
        batch = self.training_batch(seen, ids, drafts)
        hidden, logits, _, _, rows = self.model._backbone_forward(**batch)
        previous = self.model._predecessor_ids(batch["input_ids"], rows)
        candidates, scores = self.model.candidate_selector.select(logits, hidden, previous)
        return scattered(candidates[0], scores[0])[self.first_row :][: 1 + len(drafts)]


class Flat(BlockOracle):
    """A model with a flat config. Unless a subclass says otherwise, `model` is z-lab's."""

    def __init__(self, target):
        super().__init__(target)
        self._blocks = {}

    def states(self, seen, ids, embed):
        """The final states of the block after `ids`, which all paths through a tree share."""
        if tuple(ids) not in self._blocks:
            self._blocks[tuple(ids)] = self.block(seen, ids, embed)
        return self._blocks[tuple(ids)]

    def block(self, seen, ids, embed):
        size = self.model.block_size
        return self.model(
            position_ids=torch.arange(len(ids) - 1 + size)[None],
            noise_embedding=embed(torch.tensor([[ids[-1]] + [MASK] * (size - 1)])),
            target_hidden=self.taps(seen, ids),
        )


class ZLabDFlash2(Flat):
    def __init__(self, folder, target, **keys):
        super().__init__(target)
        sizes = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": RANK}
        own = {"block_size": 8, "mask_token_id": MASK, "target_layer_ids": OUTPUTS}
        own |= sizes | {"selector_top_k": 16} | keys
        config = LAYERS | {"architectures": ["DFlash2DraftModel"], "dflash_config": own}
        model = import_dflash().DFlash2DraftModel(Qwen3Config(**config))
        self.model = randomised(model, read_tensors(DFLASH))
        write(folder, config, self.model.state_dict())

    def after(self, seen, ids, drafts):
        """The package gives probabilities, and so logits only up to a constant in each row."""
        hidden, rows = self.states(seen, ids, self.target.get_input_embeddings()), []
        for row, previous in enumerate([ids[-1], *drafts], 1):
            _, candidates, shares = self.model.propose(
                hidden[:, row : row + 1], torch.tensor([previous]), self.target.lm_head, 1.0
            )
            rows.append(scattered(candidates[0], shares[0].log()))
        return torch.cat(rows)


class FlatDSpark(Flat):
    """DSpark as DeepSpec and SpecForge train it: every row predicts, the anchor's too.

    Neither has a package. Their Qwen3 layers are z-lab's, and speculators has their Markov heads.
    """

    def __init__(self, target, markov_type):
        super().__init__(target)
        head = import_speculators().models.dspark.model_definitions.MarkovHead(
            verifier_vocab_size=VOCAB,
            draft_vocab_size=VOCAB,
            markov_rank=RANK,
            hidden_size=HIDDEN,
            head_type=markov_type or "vanilla",
        )
        self.markov = randomised(head) if markov_type else None
        self.keys = {"mask_token_id": MASK, "target_layer_ids": OUTPUTS, "markov_rank": 0}
        self.tensors = {}
        if markov_type:
            self.keys |= {"markov_rank": RANK, "markov_head_type": markov_type}
            self.keys |= {"enable_confidence_head": True, "confidence_head_with_markov": True}
            self.tensors = head.state_dict(prefix="markov_head.") | {
                "confidence_head.proj.weight": torch.ones(1, HIDDEN + RANK),
                "confidence_head.proj.bias": torch.ones(1),
            }

    def use_trained_layers(self, config):
        model = import_dflash().DFlashDraftModel(Qwen3Config(**config))
        self.model = randomised(model, read_tensors(DFLASH))
        self.tensors |= self.model.state_dict()

    def after(self, seen, ids, drafts):
        hidden = self.states(seen, ids, self.embed)[:, : 1 + len(drafts)]
        logits, previous = self.head(hidden), torch.tensor([[ids[-1], *drafts]])
        if self.markov:
            logits += self.markov.block_bias(prev_token_ids=previous, hidden_states=hidden)
        return logits[0]


class SpecForge(FlatDSpark):
    def __init__(self, folder, target, markov_type="vanilla"):
        super().__init__(target, markov_type)
        more = {"attention_mode": "gqa", "projector_type": "dspark", "confidence_head_alpha": 1.0}
        config = LAYERS | {"architectures": ["DSparkDraftModel"], "block_size": 7}
        config["dflash_config"] = self.keys | more
        self.use_trained_layers(config)
        self.embed, self.head = target.get_input_embeddings(), target.lm_head
        write(folder, config, self.tensors)


class DeepSpecQwen(FlatDSpark):
    def __init__(self, folder, target, markov_type="vanilla"):
        super().__init__(target, markov_type)
        config = FULL_LAYERS | self.keys | {"architectures": ["Qwen3DSparkModel"], "block_size": 7}
        self.use_trained_layers(config)
        table, head = 9 * target.lm_head.weight, 1.2 * target.lm_head.weight
        self.embed, self.head = (lambda tokens: table[tokens]), (lambda hidden: hidden @ head.T)
        own = {"embed_tokens.weight": table, "lm_head.weight": head}
        write(folder, config, self.tensors | own)


class DeepSpecGemma(FlatDSpark):
    """transformers' Gemma 4 with full layers alone, into each of which hooks put the context."""

    BLOCK, CAP = 5, 2.0

    def __init__(self, folder, target, markov_type="vanilla", **keys):
        super().__init__(target, markov_type)
        text = read_json(GEMMA / "config.json")["text_config"] | keys
        text |= {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2}
        text |= {"final_logit_softcapping": self.CAP, "tie_word_embeddings": False}
        self.model = Gemma4TextModel(Gemma4TextConfig(**text, attn_implementation="eager"))
        self.model.fc = torch.nn.Linear(len(INPUTS) * HIDDEN, HIDDEN, bias=False)
        self.model.hidden_norm = torch.nn.RMSNorm(HIDDEN, text["rms_norm_eps"])
        self.model.lm_head = torch.nn.Linear(HIDDEN, VOCAB, bias=False)
        self.embed = randomised(self.model).embed_tokens
        for layer in self.model.layers:
            layer.input_layernorm.register_forward_hook(self._put_in_context)
        config = text | self.keys | {"architectures": ["Gemma4DSparkModel"]}
        stray = {"rope_theta": None, "rope_type": "default"}  # as in the published 12B's config
        config |= {"block_size": self.BLOCK, "rope_parameters": text["rope_parameters"] | stray}
        write(folder, config, self.tensors | self.model.state_dict())

    def _put_in_context(self, module, inputs, normed):
        return torch.cat([self.context, normed[:, -self.BLOCK :]], 1)

    def block(self, seen, ids, embed):
        self.context = self.model.hidden_norm(self.model.fc(self.taps(seen, ids)))
        rows = embed(torch.tensor([ids + [MASK] * (self.BLOCK - 1)]))
        sees_all = {"full_attention": torch.zeros(1, 1, rows.shape[1], rows.shape[1])}
        output = self.model(inputs_embeds=rows, attention_mask=sees_all, use_cache=False)
        return output.last_hidden_state[:, -self.BLOCK :]

    def head(self, hidden):
        return self.CAP * torch.tanh(self.model.lm_head(hidden) / self.CAP)
