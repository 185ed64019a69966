"""Draft logits for each dialect and flag, against a cache-free loop of transformers' modules."""

import subprocess
import sys
from dataclasses import dataclass, field

import pytest
import torch

from dist_specdec import CheckpointError
from dist_specdec.kernels.interface import Kernels
from tests.builders import DROP, local, plan, random_ids, random_llama, random_qwen3, variant
from tests.drafters.random_heads import Design, RandomHead
from tests.drafters.watching import HOT, assert_logits_match, assert_rounds_vary, watched
from tests.models import oracles

TAPS = "eagle_aux_hidden_state_layer_ids"
PROMPT = random_ids(21)
NVIDIA = {"use_input_layernorm_in_first_layer": True, "use_last_layernorm": True}
TWO, THREE = {"num_hidden_layers": 2}, {"num_hidden_layers": 3}
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}
BIASES = {"attention_bias": True, "mlp_bias": True}


@dataclass
class Case:
    dialect: str
    design: Design
    config: dict = field(default_factory=dict)  # NVIDIA's goes under `eagle_config`
    flat: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    prefix: str = "layers.{}."

    def write(self, folder, target):
        head = RandomHead(self.design, target)
        config = {"draft_vocab_size": self.design.rows}
        if self.dialect == "speculators":
            config |= {"speculators_model_type": "eagle3", "transformer_layer_config": head.sizes}
        else:
            name = "LlamaForCausalLM" + "Eagle3" * (self.dialect == "SpecForge")
            config |= head.sizes | {"architectures": [name]}
        config |= (
            {"eagle_config": NVIDIA | self.config} if self.dialect == "NVIDIA" else self.config
        )
        config = {k: v for k, v in (config | self.flat).items() if v is not DROP}
        return head, head.save(folder, config, self.prefix)


CASES = {
    "safeailab": Case(
        "SafeAILab",
        Design(layer={"rope_theta": 1e4}),
        flat={"rope_theta": DROP, "head_dim": DROP},
        prefix="midlayer.",
    ),
    "known-by-its-tensors-alone": Case("SafeAILab", Design(rows=None), prefix="midlayer."),
    "specforge": Case(
        "SpecForge",
        Design(taps=(1, 3, 7), own_embedding=True),
        {"eagle_config": {TAPS: [0, 2, 6], "use_aux_hidden_state": True}},
        {"model_type": "qwen3", "sliding_window": 4, "use_sliding_window": False},
        prefix="midlayer.",
    ),
    "copied-from-the-targets-config": Case(
        "SpecForge",
        Design(),
        flat={
            "model_type": "qwen2",
            "num_hidden_layers": 8,
            "layer_types": ["sliding_attention", "full_attention"] * 4,
            "sliding_window": 4,
        },
        prefix="midlayer.",
    ),
    "another-width": Case(
        "SpecForge",
        Design(layer={"hidden_size": 48}, own_embedding=True, extras=("fc_norm",)),
        {"target_hidden_size": 64, "fc_norm": True},
        prefix="midlayer.",
    ),
    "regular-later-layers": Case(
        "NVIDIA",
        Design(taps=(2, 5, -1), layer=THREE, normed_carry=True),
        {TAPS: [-1, 1, 4], "return_hidden_post_norm": True},
        prefix="midlayer.{}.",
    ),
    "fused-later-layers": Case(
        "NVIDIA", Design(layer=TWO, fused=2, rows=1024), {"next_layer_regular": False}
    ),
    "eh-proj": Case(
        "NVIDIA", Design(layer=TWO, fused=0, extras=("eh_proj",)), {"eh_proj_before_attn": True}
    ),
    "biases": Case(
        "NVIDIA",
        Design(layer=BIASES, fused=0, extras=("eh_proj", "eh_proj_bias", "fc_bias")),
        {"eh_proj_before_attn": True, "eh_proj_bias": True},
        {"bias": True},
    ),
    "last-state-only": Case(
        "NVIDIA",
        Design(taps=(-1,), extras=("no_fc",), rows=None),
        {"use_aux_hidden_state": False},
        {"model_type": "llama4_text", "intermediate_size": 32, "intermediate_size_mlp": 75},
    ),
    "one-tap": Case("NVIDIA", Design(taps=(6,), extras=("no_fc",)), {TAPS: [5]}),
    "stock-later-layers": Case(
        "speculators",
        Design(
            layer=TWO | SLIDING | BIASES,
            later_norm="input_layernorm",
            extras=("input_norm",),
            normed_residual=True,
        ),
        {"norm_before_fc": True, "norm_before_residual": True},
    ),
    "qwen3-layers": Case(
        "speculators",
        Design(
            taps=(0, 3, 5, 7),
            layer=TWO | SLIDING | {"model_type": "qwen3", "use_sliding_window": True},
            later_norm="input_layernorm",
            extras=("fc_norm",),
            normed_carry=True,
        ),
        {TAPS: [0, 3, 5, 7], "fc_norm": True, "norm_output": True},
    ),
    "overrides": Case(
        "speculators",
        Design(taps=(6, 1, 3), normed_carry=True, embedding_scale=8),
        {TAPS: [2, 30, 57], "norm_before_residual": True},
        options={
            "taps": [6, 1, 3],
            "norm_before_residual": False,
            "norm_output": True,
            "embedding_scale": 8,
        },
    ),
}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = random_llama(tmp_path_factory.mktemp("target"), num_hidden_layers=8)
    return folder, oracles.load(folder)


@pytest.fixture(scope="module")
def plain(target):
    with local(target[0]) as engine:
        return engine.generate(PROMPT, **HOT).token_ids


@pytest.fixture
def assert_drafts_as_designed(target, plain, tmp_path):
    def check(case, **options):
        head, folder = case.write(tmp_path / "head", target[1])
        options |= {"draft": folder, "draft_option": case.options, "chain": 3}
        assert plan(target[0], **options).draft.wiring["dialect"] == case.dialect
        with watched(target[0], max_batch_tokens=8, **options) as (engine, seen):
            result = engine.generate(PROMPT, **HOT)
        assert result.token_ids == plain
        assert_rounds_vary(result)
        assert_logits_match(result, seen, head.oracle(PROMPT + plain))

    return check


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_draft_logits_match_through_rejections(case, tp, assert_drafts_as_designed):
    assert_drafts_as_designed(case, tp=tp)


@pytest.mark.parametrize("name", ["biases", "qwen3-layers"])
def test_padded_torch_passes_on_a_rank_of_its_own_match(
    name, assert_drafts_as_designed, monkeypatch
):
    monkeypatch.setattr(Kernels, "capturable", True)
    assert_drafts_as_designed(CASES[name], kernels="torch", draft_placement="dedicated")


@pytest.mark.parametrize(
    ("config", "taps"),
    [
        ({"eagle_config": {TAPS: [1, 3, 7]}}, (2, 4, 8)),
        ({"eagle_config": {TAPS: [1, 3, 8]}}, (1, 3, 8)),  # there is no layer 8 to have an output
        ({TAPS: [1, 3, 7]}, (1, 3, 7)),
    ],
)
def test_a_flat_configs_ids_are_outputs_only_under_eagle_config(config, taps, target, tmp_path):
    _, folder = Case("SpecForge", Design(), config).write(tmp_path / "head", target[1])
    assert plan(target[0], draft=folder).draft.taps == taps


@pytest.mark.parametrize("name", ["safeailab", "known-by-its-tensors-alone"])
def test_a_flat_head_is_not_taken_for_a_language_model(name, target, tmp_path):
    _, folder = CASES[name].write(tmp_path / "head", target[1])
    with pytest.raises(CheckpointError, match="pass it as the draft"):
        plan(folder, tokenizer_path=target[0])
    with pytest.raises(CheckpointError, match="suits method 'eagle3'"):
        plan(target[0], draft=folder, method="model")


@pytest.mark.parametrize(
    ("layers", "prefix"), [(2, "midlayer."), (8, "layers.{}."), (36, "midlayer.")]
)
def test_a_head_of_one_layer_has_one_whatever_its_flat_config_says(
    layers, prefix, target, tmp_path
):
    case = Case("SpecForge", Design(), flat={"num_hidden_layers": layers}, prefix=prefix)
    _, folder = case.write(tmp_path / "head", target[1])
    assert len(plan(target[0], draft=folder).draft.checkpoint.shape.layers) == 1


def test_a_head_that_lost_a_layer_is_refused(target, tmp_path):
    _, folder = Case("SpecForge", Design(), flat=TWO).write(tmp_path / "head", target[1])
    with pytest.raises(CheckpointError, match=r"missing tensor layers\.1\."):
        plan(target[0], draft=folder)


def test_a_speculators_head_for_qwen3_may_call_its_target_llama(tmp_path):
    """As speculators 0.3.0's trainer does. Some files keep its copies of the target's tensors."""
    target = random_qwen3(tmp_path / "target", num_hidden_layers=8)
    verifier = {"name_or_path": "Qwen/Qwen3-8B", "architectures": ["LlamaForCausalLM"]}
    case = Case("speculators", Design(), {"speculators_config": {"verifier": verifier}})
    head, folder = case.write(tmp_path / "head", oracles.load(target))
    copies = {"verifier_lm_head.weight": torch.ones(9, 64), "verifier_norm.weight": torch.ones(64)}
    folder = variant(folder, tmp_path / "with-copies", tensors=copies)
    with watched(target, draft=folder, chain=3) as (engine, seen):
        result = engine.generate(PROMPT, **HOT)
    assert_logits_match(result, seen, head.oracle(PROMPT + result.token_ids))


@pytest.mark.parametrize(
    ("config", "tensors", "method"),
    [
        ({"architectures": ["PEagleDraftModel"]}, {}, "P-EAGLE"),
        ({"ptd_token_id": 7}, {}, "P-EAGLE"),
        ({}, {"mask_hidden": torch.ones(1, 1, 192)}, "P-EAGLE"),
        ({"architectures": ["LlamaForCausalLMEagle"]}, {}, "EAGLE-1 and EAGLE-2"),
        ({}, {"norm.weight": DROP, "layers.0.hidden_norm.weight": DROP}, "EAGLE-1 and EAGLE-2"),
        ({"medusa_num_heads": 4}, {}, "Medusa"),
        ({"architectures": ["NovelDraftModel"]}, {}, "Novel"),
    ],
)
def test_a_relative_of_eagle3_is_refused_by_name(config, tensors, method, target, tmp_path):
    _, folder = Case("SafeAILab", Design()).write(tmp_path / "head", target[1])
    with pytest.raises(CheckpointError, match=f": {method} drafters are not implemented"):
        plan(target[0], draft=variant(folder, tmp_path / "relative", config, tensors))


def test_a_relative_is_refused_by_its_config_before_any_weights_are_sought(target, tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": ["PEagleDraftModel"]}')
    with pytest.raises(CheckpointError, match="P-EAGLE drafters are not implemented"):
        plan(target[0], draft=tmp_path)


def test_a_head_of_another_width_cannot_borrow_the_embedding(target, tmp_path):
    case = Case("SpecForge", Design(layer={"hidden_size": 48}), {"target_hidden_size": 64})
    with pytest.raises(CheckpointError, match="missing tensor embed_tokens"):
        plan(target[0], draft=case.write(tmp_path / "head", target[1])[1])


def test_a_pickled_head_is_converted_once_and_without_torch_in_the_client(
    target, tmp_path, monkeypatch
):
    head, folder = CASES["safeailab"].write(tmp_path / "head", target[1])
    (folder / "model.safetensors").unlink()
    torch.save(head.tensors("midlayer."), folder / "pytorch_model.bin")
    client = (
        "import sys; from dist_specdec.planning.planner import Options, make_plan;"
        "make_plan(Options(target=sys.argv[1], draft=sys.argv[2]));"
        "sys.exit('torch' in sys.modules)"
    )
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    subprocess.run([sys.executable, "-c", client, target[0], folder], check=True)
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: pytest.fail("converted again"))
    with watched(target[0], draft=folder, chain=3, kernels="torch") as (engine, seen):
        result = engine.generate(PROMPT, **HOT)
    assert_logits_match(result, seen, head.oracle(PROMPT + result.token_ids))
