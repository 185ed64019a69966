"""Heads with latent attention, against cache-free loops over transformers' modules."""

import copy

import pytest
import torch
from torch import nn
from transformers import DeepseekV3Config, Mistral4Model
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as v3

from dist_specdec import CheckpointError, ConfigError
from tests.builders import local, plan, random_ids
from tests.drafters.random_heads import Design, RandomHead
from tests.drafters.watching import HOT, assert_logits_match, assert_rounds_vary, watched
from tests.models import latent_models as models

PROMPT = random_ids(21)
WARM = HOT | {"temperature": 1.3, "max_tokens": 36}  # any hotter, and rejections are too few
TAPS = "eagle_aux_hidden_state_layer_ids"


class LatentHead(RandomHead):
    """Its layers are DeepSeek-V3's dense ones."""

    def _build(self, layer_class):
        super()._build(layer_class)
        sizes = {key: value for key, value in self.sizes.items() if key != "head_dim"}
        self.sizes = sizes | models.LATENT | models.DEEPSEEK_ROPE | self.design.layer
        self.sizes |= {"model_type": "deepseek_v3", "num_key_value_heads": 4}
        config = DeepseekV3Config(**copy.deepcopy(self.sizes), attn_implementation="eager")
        self.rotary = v3.DeepseekV3RotaryEmbedding(config)
        for index, layer in enumerate(self.layers):
            attention = layer.self_attn = v3.DeepseekV3Attention(config, index)
            for name in ("q_proj", "q_a_proj", "kv_a_proj_with_mqa"):
                if index < self.design.fused and (old := getattr(attention, name)):
                    wide = nn.Linear(2 * old.in_features, old.out_features, old.bias is not None)
                    setattr(attention, name, wide)


class MistralHead(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.model = Mistral4Model(config)
        del self.model.embed_tokens
        self.eagle_linear = nn.Linear(2 * config.hidden_size, config.hidden_size, False)

    def oracle(self, target, ids):
        states = target.model(input_ids=torch.tensor([ids])).last_hidden_state[0]

        def chain(committed, drafts):
            tokens, inputs = committed[1:], states[: len(committed) - 1]
            for draft in drafts:
                embedded = target.model.embed_tokens(torch.tensor(tokens))
                mixed = self.eagle_linear(torch.cat([embedded, inputs], -1))
                state = self.model(inputs_embeds=mixed[None], use_cache=False).last_hidden_state
                tokens, inputs = [*tokens, draft], torch.cat([inputs, state[0, -1:]])
            return target.lm_head(inputs[-len(drafts) :])

        return chain


def with_plain_output(folder, model):
    with local(folder) as engine:
        return folder, model, engine.generate(PROMPT, **WARM).token_ids


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    return with_plain_output(*models.deepseek(tmp_path_factory.mktemp("deepseek")))


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    return with_plain_output(*models.mistral(tmp_path_factory.mktemp("mistral")))


def assert_drafts_like(oracle, target, plain, **options):
    with watched(target, max_batch_tokens=8, chain=3, **options) as (engine, seen):
        result = engine.generate(PROMPT, **WARM)
    assert result.token_ids == plain
    assert_rounds_vary(result)
    assert_logits_match(result, seen, oracle)


@pytest.mark.parametrize(
    ("tp", "layer"),
    [
        (1, {}),
        (2, {"num_hidden_layers": 2}),
        (2, {"q_lora_rank": None, "attention_bias": True}),
    ],
    ids=["one-layer", "two-layers", "full-rank-queries-and-biases"],
)
def test_an_eagle3_heads_logits_match_through_rejections(tp, layer, deepseek, tmp_path):
    folder, model, plain = deepseek
    head = LatentHead(Design(taps=(0, 1, 2), layer=layer), model)
    config = head.sizes | models.EXPERTS | {"first_k_dense_replace": 0}  # copied from a target
    config |= {"architectures": ["Eagle3DeepSeekV3ForCausalLM"], "draft_vocab_size": 300}
    draft = head.save(tmp_path / "head", config | {TAPS: [0, 1, 2]}, "layers.{}.")
    assert_drafts_like(head.oracle(PROMPT + plain), folder, plain, draft=draft, tp=tp)


def mistral_head(folder, layers=1, dense=0, fp8=False, prefix=""):
    config = models.mistral_config(num_hidden_layers=layers, first_k_dense_replace=dense)
    head = models.perturbed(lambda: MistralHead(config), seed=1)
    tensors, params = models.mistral_tensors(head), models.mistral_params(config)
    params["moe"]["first_k_dense_replace"] = 0  # the tensors decide
    if fp8:
        tensors, quantization = models.quantize_for_mistral(tensors)
        params |= quantization
    return head, models.save_for_mistral(folder, params, {prefix + n: tensors[n] for n in tensors})


@pytest.mark.parametrize(
    ("tp", "design"),
    [(1, {}), (2, {"fp8": True}), (2, {"layers": 2, "dense": 1, "prefix": "language_model."})],
    ids=["plain", "fp8", "a-dense-layer"],
)
def test_mistrals_heads_logits_match_through_rejections(tp, design, mistral, tmp_path):
    folder, model, plain = mistral
    head, draft = mistral_head(tmp_path, **design)
    assert_drafts_like(head.oracle(model, PROMPT + plain), folder, plain, draft=draft, tp=tp)


def test_mistrals_head_and_model_are_told_apart(mistral, tmp_path):
    target, (_, head) = mistral[0], mistral_head(tmp_path)
    assert [plan(target, draft=each).draft.method for each in (head, target)] == ["eagle", "model"]
    with pytest.raises(CheckpointError, match="pass it as the draft"):
        plan(head, tokenizer_path=target)
    with pytest.raises(ConfigError, match="reads one tap"):
        plan(target, draft=head, draft_option={"taps": [1, 2]})
