import pytest

from dist_specdec import ConfigError
from dist_specdec.config.options import Options, load_options
from dist_specdec.config.request import Params
from dist_specdec.planning.planner import make_plan
from dist_specdec.runtime.selection import settle_runtime
from tests.support import GEMMA, GEMMA_HEAD, ROOT

YAML = "# engine\ntarget: modèle\n\nmax-batch: 4\nno-exact: true\nkv_cache_memory: 1GiB\ndraft:\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_a_config_reads_the_same_however_it_was_saved(tmp_path, encoding, ending):
    path = tmp_path / "engine.yaml"
    path.write_bytes(YAML.replace("\n", ending).encode(encoding))
    options = load_options(path, {})
    assert (options.target, options.max_batch, options.exact) == ("modèle", 4, False)
    assert (options.kv_cache_memory, options.draft) == (2**30, None)


def test_arguments_win_over_the_file(tmp_path):
    path = tmp_path / "engine.yaml"
    path.write_text(YAML)
    options = load_options(path, {"max_batch": 9, "exact": True, "target": None})
    assert (options.target, options.max_batch, options.exact) == ("modèle", 9, True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("target: t\ndraft_pt: 2", "unknown option 'draft_pt'; did you mean 'draft_tp'"),
        ("traget: t", "unknown option 'traget'; did you mean 'target'"),
        ("tp: 2", "'target' is required"),
        ("target: t\ntp: 0", "'tp' cannot be 0"),
        ("target: t\ntp: yes", "'tp' cannot be True"),
        ("target: t\nchain: 99", "'auto' or a number from 0 to 16"),
        ("target: t\nkv_cache_memory: lots", "'kv_cache_memory' cannot be 'lots'"),
        ("target: t\nmax_batch: 1\nmax-batch: 2", "line 3: 'max_batch' is set twice"),
        ("target: t\n\ttp: 2", "line 2: not valid YAML"),
        ("target: !!python/object/apply:os.getcwd []", "line 1: not valid YAML"),
        ("- target", "must hold `option: value` lines"),
        ("target: t\nmethod: eagle3", "needs a draft"),
        ("target: t\nmethod: eagel3", "unknown method 'eagel3'; did you mean 'eagle3'"),
        ("target: t\nruntime: local\ntp: 2", "the local runtime is one rank"),
        ("target: t\ndraft_option: {taps: [1]}", "no drafter to apply to"),
        ("target: t\nruntime: torchrun", "torchrun did not start this process"),
    ],
)
def test_a_bad_config_names_its_cause(tmp_path, text, message):
    path = tmp_path / "engine.yaml"
    path.write_text(text)
    with pytest.raises(ConfigError, match=message):
        settle_runtime(load_options(path, {}))


@pytest.mark.parametrize("path", sorted((ROOT / "configs").iterdir()), ids=lambda path: path.name)
def test_each_shipped_config_makes_a_plan(path):
    plan = make_plan(load_options(path, {"target": GEMMA, "draft": GEMMA_HEAD}))
    assert len(plan.placement.world) == load_options(path, {}).tp
    assert plan.draft and (f"tp{plan.options.tp}" in path.name or path.name.startswith("cpu"))


OPTIONS = """
    target revision adapter draft draft_revision method boost draft_option chain tree tp draft_tp
    draft_placement runtime address device dtype quantize threads kernels graphs load_format exact
    max_seq_len kv_cache_memory kv_cache_dtype prefix_cache max_batch max_batch_tokens max_queue
    step_timeout max_restarts tokenizer_path replicas placement_timeout
    expert_parallel attention_dp spare_experts
"""
PARAMETERS = """
    max_tokens min_tokens temperature top_k top_p min_p seed stop stop_token_ids ignore_eos
    repetition_penalty presence_penalty frequency_penalty logit_bias logprobs prompt_logprobs
    json_schema regex choice chat_template_kwargs source_lang target_lang chain tree raw trace
"""


@pytest.mark.parametrize(
    ("model", "names"), [(Options, OPTIONS), (Params, PARAMETERS)], ids=["options", "parameters"]
)
def test_the_public_keys_are_these_and_are_documented(model, names):
    assert set(model.model_fields) == set(names.split())
    page = (ROOT / "docs" / "options.md").read_text()
    assert [name for name in model.model_fields if f"`{name}`" not in page] == []
