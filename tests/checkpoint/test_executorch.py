"""gemma4-tiny-int4, against the tokens that transformers gives for its dequantized weights."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from dist_specdec import CheckpointError, RequestError
from dist_specdec.config.request import Params, Request
from dist_specdec.text.prompts import PromptEncoder
from tests.builders import DROP, edit_json, local, plan, read_tensors, threaded, variant
from tests.checkpoint.resident import matrix_bytes
from tests.support import CHECKPOINTS, GEMMA, GEMMA_HEAD, expected_cases

INT4 = CHECKPOINTS / "gemma4-tiny-int4"
CASES = expected_cases(INT4)
REQUESTS = [{key: case[key] for key in ("prompt", "raw", "max_tokens")} for case in CASES]
UP, DOWN = "layers.0.mlp.up_proj", "layers.0.mlp.down_proj"


@pytest.mark.parametrize("kernels", ["native", "torch"])
@pytest.mark.parametrize("tp", [1, 2, 4])
@pytest.mark.parametrize("draft", [None, GEMMA_HEAD], ids=["plain", "eagle3"])
def test_it_gives_the_expected_tokens(draft, tp, kernels):
    limit = 12 if kernels == "torch" and tp > 1 else 64  # Python runs one such rank at a time
    requests = [each | {"max_tokens": min(limit, each["max_tokens"])} for each in REQUESTS]
    with threaded(INT4, draft=draft, chain=3, tp=tp, kernels=kernels) as (engine, _):
        results = engine.generate_many(requests)
    assert [each.prompt_token_ids for each in results] == [case["prompt_ids"] for case in CASES]
    assert [each.token_ids for each in results] == [case["token_ids"][:limit] for case in CASES]
    rounds = sum(each.stats.rounds for each in results)
    assert not draft or rounds < 0.7 * sum(len(each.token_ids) for each in results)


def test_ranks_may_start_inside_a_group():
    """At TP 8 a rank has 16 of `o_proj`'s inputs and 48 of `down_proj`'s; a group has 32."""
    with threaded(INT4, tp=8) as (engine, _):
        result = engine.generate(CASES[0]["prompt_ids"], max_tokens=6)
    assert result.token_ids == CASES[0]["token_ids"][:6]


@pytest.mark.parametrize("kernels", ["native", "torch"])
def test_speculation_changes_nothing_in_bf16(kernels):
    prompts, outputs = [case["prompt_ids"] for case in CASES[:3]], []
    for draft in (None, GEMMA_HEAD, INT4):
        with local(INT4, draft=draft, chain=3, dtype="bfloat16", kernels=kernels) as engine:
            results = engine.generate_many(prompts, max_tokens=12, temperature=0.8, seed=1)
        outputs.append([each.token_ids for each in results])
    assert outputs[0] == outputs[1] == outputs[2]


@pytest.mark.parametrize("kernels", ["native", "torch"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_weights_stay_packed_in_memory(dtype, kernels):
    planned = plan(INT4, dtype=dtype, kernels=kernels)
    size = (INT4 / "model.safetensors").stat().st_size
    assert 0.9 * size < matrix_bytes(planned) < 1.3 * size
    assert sum(t.nbytes for t in planned.target.tensors.values()) == pytest.approx(size, rel=0.05)


def test_stop_ids_and_chat_format_are_those_of_the_full_checkpoint():
    ours, theirs = plan(INT4), plan(GEMMA)
    assert ours.target.stop_ids == theirs.target.stop_ids == {1, 50, 106}
    roles = ["system", "user", "assistant", "user"]
    chat = Request([{"role": role, "content": f" I am {role}.\n"} for role in roles], Params())
    assert PromptEncoder(ours).encode(chat) == PromptEncoder(theirs).encode(chat)


@pytest.mark.parametrize("system", ["", "Be brief."])
def test_the_built_in_format_can_ask_for_thinking(system):
    encoder = PromptEncoder(plan(INT4))
    turns = [{"role": "system", "content": system}] * bool(system)
    params = Params(chat_template_kwargs={"enable_thinking": True})
    ids = encoder.encode(Request([*turns, {"role": "user", "content": "Hi"}], params))
    assert encoder.tokenizer.decode(ids, skip_special_tokens=False) == (
        f"<bos><|turn>system\n<|think|>\n{system}<turn|>\n<|turn>user\nHi<turn|>\n<|turn>model\n"
    )


def test_the_built_in_format_refuses_tools_and_base_models(tmp_path):
    with pytest.raises(RequestError, match=r"add chat_template\.jinja"):
        PromptEncoder(plan(INT4)).encode(Request([{"role": "tool", "content": "4"}], Params()))
    base = variant(GEMMA, tmp_path / "base", {"eos_token_id": 1})
    edit_json(base / "generation_config.json", {"eos_token_id": 1})
    (base / "chat_template.jinja").unlink()
    with pytest.raises(RequestError, match="no chat template"):
        PromptEncoder(plan(base)).encode(Request("Hi", Params()))


@pytest.mark.parametrize(
    ("module", "entry", "tensors", "words"),
    [
        (UP, {"_type": "Float8Tensor"}, {}, "Float8Tensor"),
        (UP, {"_tensor_data_names": ["qdata", "act_pre_scale"]}, {}, "act_pre_scale"),
        (UP, {"_data": {"block_size": [2, 32]}}, {}, "block_size"),
        (UP, {"_data": {"block_size": [1, 8]}}, {}, "groups of 8"),
        (UP, {"_data": {}}, {}, "block_size"),
        (UP, {}, {"qdata": torch.zeros(384, 48, dtype=torch.int8)}, "stock torchao's Int4Tensor"),
        (UP, {}, {"scale": torch.ones(384, 3)}, r"up_proj._weight_scale.*\[3, 384\]"),
        (UP, {}, {"zero_point": DROP}, "missing tensor.*zero_point"),
        (DOWN, {"_data": {"block_size": [1, 32], "activation_quantization": "int8"}}, {}, "activ"),
    ],
)
def test_other_torchao_layouts_are_refused_by_name(module, entry, tensors, words, tmp_path):
    folder = variant(INT4, tmp_path / "model")
    with safe_open(INT4 / "model.safetensors", "pt") as opened:
        metadata = opened.metadata()
    metadata[f"{module}.weight"] = json.dumps(json.loads(metadata[f"{module}.weight"]) | entry)
    stored = read_tensors(INT4) | {f"{module}._weight_{part}": t for part, t in tensors.items()}
    kept = {name: t for name, t in stored.items() if t is not DROP}
    save_file(kept, folder / "model.safetensors", metadata)
    with pytest.raises(CheckpointError, match=words):
        plan(folder)
