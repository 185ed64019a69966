"""What a newcomer types first: the version, help, short type names and vLLM's names."""

import re

import pytest

import dist_specdec
from dist_specdec.config import vllm_names
from dist_specdec.config.options import Options, load_options


def test_version(run):
    assert run("--version") == (0, f"dist-specdec {dist_specdec.__version__}\n", "")


@pytest.mark.parametrize("command", [[], ["generate"], ["serve"], ["status"], ["gpu-check"]])
def test_h_is_help(run, command):
    short = run(*command, "-h")
    assert short == run(*command, "--help") and short.code == 0 and "Usage" in short.out


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("generate --model m", "unknown option --model; use --target"),
        ("serve org/model --tp 2", "unexpected argument 'org/model'; a model is given as --target"),
        ("serve --tp 2 org/model", "a model is given as --target"),
        ("generate hello --target m", "text as --prompt"),
        ("serve --target m --tensor-parallel-size 2", "use --tp"),
        ("bench --tensor_parallel_size=2", "use --tp"),
        ("start chat --target m -tp 2", "use --tp"),
        ("serve --data-parallel-size 2", "use --replicas, or --attention-dp"),
        ("serve --enable-expert-parallel", "use --expert-parallel"),
        ("serve --enable-eplb", "use --spare-experts"),
        ("serve -dp 2", "use --replicas, or --attention-dp"),
        ("serve -ep", "use --expert-parallel"),
        ("serve --eplb-config.num_redundant_experts 2", "use --spare-experts"),
        ("plan --max-model-len 99", "use --max-seq-len"),
        ("generate --enforce-eager", "use --no-graphs"),
        ("serve --speculative-config {}", "use --draft, --method and --chain"),
        ("serve --api-key secret", "DIST_SPECDEC_API_KEY"),
        ("generate --target m --method ngram", "cannot be 'ngram'; use 'suffix'"),
        ("generate --target m --draft d --method draft_model", "use 'model'"),
        ("generate --target m --dtype half", "use 'bfloat16'"),
    ],
)
def test_a_vllm_flag_is_answered_with_ours(run, words, advice):
    ended = run(*words.split())
    assert (ended.code, ended.out) == (2, "")
    assert advice in ended.err and ended.err.count("\n") == 1 and "secret" not in ended.err


def test_a_vllm_flag_may_be_the_text_of_a_prompt(cli):
    assert cli("generate", "--prompt", "--model", "--max-tokens", 1).code == 0


def test_vllm_keys_and_arguments_are_answered_too(tmp_path):
    with pytest.raises(dist_specdec.ConfigError, match="unknown option 'model'; use 'target'"):
        dist_specdec.start(model="m")
    (config := tmp_path / "engine.yaml").write_text("target: m\ntensor-parallel-size: 2\n")
    with pytest.raises(dist_specdec.ConfigError, match="'tensor_parallel_size'; use 'tp'"):
        dist_specdec.start(config=config)


def test_the_advice_names_only_options_that_exist_and_hides_none():
    advised = {
        name for text in vllm_names._OPTIONS.values() for name in re.findall("{(.*?)}", text)
    }
    assert {name.removeprefix("no_") for name in advised} <= set(Options.model_fields)
    assert not any(map(vllm_names.advice, Options.model_fields))


def test_short_type_names_are_the_long_ones():
    short = load_options(None, {"target": "m", "dtype": "bf16", "kv_cache_dtype": "fp8"})
    assert short == Options(target="m", dtype="bfloat16", kv_cache_dtype="float8")
    assert load_options(None, {"target": "m", "dtype": "fp32"}).dtype == "float32"
