"""Hub ids: one commit for an engine's life, checks before downloads, and no needless file."""

import json
import shutil
import socket
from contextlib import ExitStack

import huggingface_hub
import pytest
import torch
import torch.distributed as dist
from huggingface_hub import constants, hf_api
from safetensors.torch import save_file

import dist_specdec
from dist_specdec import CheckpointError, ConfigError
from dist_specdec.checkpoint.folder import Folder
from dist_specdec.client.starting import launch
from dist_specdec.config.request import Params, Request
from dist_specdec.runtime import torchrun
from dist_specdec.text.prompts import PromptEncoder
from tests.builders import (
    DROP,
    edit_json,
    local,
    plan,
    random_llama,
    read_json,
    read_tensors,
    variant,
)
from tests.checkpoint.mock_hub import MockHub
from tests.checkpoint.tuning import save_lora
from tests.support import CHECKPOINTS, GEMMA, GEMMA_HEAD

PROMPT = [2, 300, 400, 500]
INDEX = "model.safetensors.index.json"
SHARDS = sorted(file.name for file in GEMMA.glob("*.safetensors"))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub of the test's own, and an empty cache."""
    with MockHub() as server:
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """Two models of one shape, and what each says."""
    folders = [random_llama(tmp_path_factory.mktemp("llama"), seed) for seed in (1, 2)]
    said = [says(folder) for folder in folders]
    assert said[0] != said[1]
    return list(zip(folders, said, strict=True))


def says(target, **options):
    with local(target, kernels="torch", **options) as engine:
        return engine.generate(PROMPT, max_tokens=6).token_ids


def says_as_planned(planned):
    with ExitStack() as stack:
        engine = stack.enter_context(dist_specdec.Engine(launch(planned, stack), ExitStack()))
        return engine.generate(PROMPT, max_tokens=6).token_ids


def move_to_another_host(tmp_path, monkeypatch):
    """The planner's files are gone, and the cache is elsewhere."""
    shutil.rmtree(tmp_path / "hub")
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "other-hub"))


def test_a_revision_is_a_branch_a_tag_or_a_commit(hub, versions):
    (old, old_says), (new, new_says) = versions
    first = hub.push("lab/model", old)
    hub.push("lab/model", old, "refs/pr/1")
    hub.push("lab/model", new)
    assert says("lab/model") == new_says
    assert says("lab/model", revision="refs/pr/1") == says(f"lab/model@{first}") == old_says
    planned = plan("lab/model", draft="lab/model", draft_revision=first)
    assert {each.source for each in planned.draft.checkpoint.tensors.values()} == {
        f"lab/model@{first}"
    }
    assert not any(first in each.source for each in planned.target.tensors.values())


@pytest.mark.parametrize(
    ("target", "options", "words"),
    [
        ("lab/model", {"revision": "v9"}, "lab/model at v9 .* Invalid rev id: v9"),
        ("lab/absent", {}, "lab/absent is not a folder here.* Repository not found"),
        ("lab/model@main", {"revision": "main"}, "names a revision already"),
        (GEMMA, {"revision": "main"}, "revision applies to a hub id.* local folder"),
        (GEMMA, {"draft_revision": "main"}, "no draft"),
        ("lab/model", {"revision": 1.10}, "in quotes"),
    ],
)
def test_a_revision_or_id_that_names_nothing_is_refused(target, options, words, hub):
    hub.push("lab/model", GEMMA)
    with pytest.raises(ConfigError, match=words):
        plan(target, **options)


def test_another_host_reads_the_planned_commit_after_a_push(hub, versions, tmp_path, monkeypatch):
    (old, _), (new, _) = versions
    lora = save_lora(old, tmp_path / "lora", target_modules=["v_proj"], pickled=True)
    expected = says(old, adapter=save_lora(old, tmp_path / "plain", target_modules=["v_proj"]))
    hub.push("lab/model", old), hub.push("lab/lora", lora)
    planned = plan("lab/model", adapter="lab/lora", runtime="local", kernels="torch")
    request = Request("Hello there", Params(raw=True))
    ids = PromptEncoder(planned).encode(request)

    pushed = variant(new, tmp_path / "pushed")
    (pushed / "tokenizer.json").write_text("{}")
    hub.push("lab/model", pushed)
    hub.push("lab/lora", save_lora(old, tmp_path / "lora-2", seed=5, target_modules=["v_proj"]))
    move_to_another_host(tmp_path, monkeypatch)
    assert PromptEncoder(planned).encode(request) == ids
    assert says_as_planned(planned) == expected


def test_a_host_that_shares_the_planners_cache_needs_no_hub(hub, versions, tmp_path, monkeypatch):
    folder, expected = versions[0]
    hub.push("lab/model", folder)
    planned = plan("lab/model", runtime="local", kernels="torch")
    hub.refs.clear()
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "other-hub"))
    assert says_as_planned(planned) == expected


def test_torchruns_ranks_take_the_first_ranks_commit(hub, versions):
    store = dist.HashStore()
    hub.push("lab/model", versions[0][0])
    first = plan("lab/model")
    hub.push("lab/model", versions[1][0])
    second = plan("lab/model")
    assert second.target != first.target
    agreed = [
        torchrun._with_first_ranks_commits(each, store, rank)
        for rank, each in enumerate([first, second])
    ]
    assert agreed[0].target == agreed[1].target == first.target


def test_what_the_index_names_is_fetched_and_no_more(hub, tmp_path):
    folder = variant(GEMMA, tmp_path / "model")
    (folder / SHARDS[1]).rename(folder / "mtp[0].safetensors")
    files = read_json(folder / INDEX)["weight_map"]
    renamed = {name: file.replace(SHARDS[1], "mtp[0].safetensors") for name, file in files.items()}
    edit_json(folder / INDEX, {"weight_map": renamed})
    for unused in ("model.fp16.safetensors", "consolidated.safetensors", "pytorch_model.bin"):
        (folder / unused).write_bytes(b"unused")
    hub.push("lab/model", folder)
    assert says("lab/model") == says(GEMMA)
    assert hub.weights_served() == [SHARDS[0], "mtp[0].safetensors"]


def test_a_single_file_wins_over_stale_shards_on_the_hub_too(
    hub, versions, tmp_path, caplog, monkeypatch
):
    (old, _), (new, expected) = versions
    folder = variant(new, tmp_path / "model")
    shutil.copyfile(old / "model.safetensors", folder / "model-00001-of-00001.safetensors")
    stale = dict.fromkeys(read_tensors(old), "model-00001-of-00001.safetensors")
    (folder / INDEX).write_text(json.dumps({"weight_map": stale}))
    hub.push("lab/model", folder)
    assert says("lab/model") == expected
    assert hub.weights_served() == ["model.safetensors"]
    assert sum("not the shards" in message for message in caplog.messages) == 1

    (Folder("lab/model").path / "model.safetensors").unlink()
    huggingface_hub.snapshot_download("lab/model", ignore_patterns=["model.safetensors"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(CheckpointError, match=r"did not serve model\.safetensors"):
        plan("lab/model")


@pytest.mark.parametrize("outage", ["HF_HUB_OFFLINE", "no connection"])
def test_a_cache_that_another_program_filled_serves_offline(outage, hub, tmp_path, monkeypatch):
    folder = variant(GEMMA, tmp_path / "model")
    for unused in ("model.fp16.safetensors", "added_tokens.json"):
        (folder / unused).write_text("{}")
    hub.push("lab/model", folder)
    huggingface_hub.snapshot_download("lab/model", ignore_patterns=["*fp16*", "added*"])
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        if outage == "HF_HUB_OFFLINE":
            monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        else:
            nowhere = f"http://127.0.0.1:{closed.getsockname()[1]}"
            monkeypatch.setattr(constants, "ENDPOINT", nowhere)
            monkeypatch.setattr(hf_api.api, "endpoint", nowhere)
        assert says("lab/model") == says(GEMMA)


def test_weights_that_are_not_cached_are_blamed_on_the_outage(hub, tmp_path, monkeypatch):
    hub.push("lab/model", GEMMA)
    plan("lab/model", load_format="random")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(CheckpointError, match=r"did not serve model\.safetensors\.index"):
        plan("lab/model")
    unlisted = shutil.ignore_patterns("trees")  # older clients keep no list of a commit's files
    older = shutil.copytree(tmp_path / "hub", tmp_path / "older", ignore=unlisted)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(older))
    with pytest.raises(CheckpointError, match=r"not cached.*HF_HUB_OFFLINE"):
        plan("lab/model")


def unsupported_drafter(folder):
    return variant(GEMMA_HEAD, folder, {"speculators_model_type": "medusa"})


def drafter_for_another_target(folder):
    return variant(GEMMA_HEAD, folder, {"eagle_aux_hidden_state_layer_ids": [2, 30, 57]})


def drafter_that_lacks_a_tensor(folder):
    return variant(GEMMA_HEAD, folder, tensors={"fc.weight": DROP})


@pytest.mark.parametrize(
    ("make", "options", "words"),
    [
        (unsupported_drafter, {}, "lab/head: .*medusa"),
        (drafter_for_another_target, {}, "lab/head: .*another target"),
        (drafter_that_lacks_a_tensor, {}, "lab/head: .*fc"),
        (lambda _: GEMMA_HEAD, {"draft_option": {"tapz": [1]}}, "tapz"),
        (lambda _: GEMMA_HEAD, {"max_seq_len": 4096, "kv_cache_memory": "1MiB"}, "4096 tokens"),
    ],
)
def test_what_cannot_run_is_refused_before_any_weights_are_fetched(
    make, options, words, hub, tmp_path
):
    hub.push("lab/model", GEMMA), hub.push("lab/head", make(tmp_path / "head"))
    with pytest.raises(ConfigError, match=words):
        plan("lab/model", draft="lab/head", **options)
    assert hub.weights_served() == []


def test_an_adapter_for_another_model_is_refused_before_any_weights_are_fetched(
    hub, versions, tmp_path
):
    hub.push("lab/model", GEMMA)
    hub.push("lab/lora", save_lora(versions[0][0], tmp_path / "lora", target_modules=["q_proj"]))
    with pytest.raises(CheckpointError, match="lab/lora: it was made for another target"):
        plan("lab/model", adapter="lab/lora")
    assert hub.weights_served() == []


@pytest.mark.parametrize("ranges", [True, False], ids=["the hub", "a mirror without ranges"])
def test_a_quantized_target_and_a_head_plan_as_their_folders_do(ranges, hub):
    hub.serves_ranges = ranges
    target = CHECKPOINTS / "gemma4-tiny-int4"
    hub.push("lab/model", target), hub.push("lab/head", GEMMA_HEAD)
    ours, theirs = plan("lab/model", draft="lab/head"), plan(target, draft=GEMMA_HEAD)
    assert ours.draft.settings == theirs.draft.settings  # with the values of d2t
    assert ours.target.manifest == theirs.target.manifest
    assert hub.weights_served() == ["model.safetensors"] * 2


def test_a_head_that_is_called_tied_is_compared_once_it_is_here(hub, tmp_path):
    tied = random_llama(tmp_path / "tied", tie_word_embeddings=True)
    tensors = read_tensors(tied)
    head = tensors["model.embed_tokens.weight"].clone()
    head[-1] += 1
    save_file(tensors | {"lm_head.weight": head}, tied / "model.safetensors")
    hub.push("lab/model", tied)
    assert not plan("lab/model").target.shape.tied_head


def test_a_pickled_drafter_is_fetched_by_its_name_alone(hub, tmp_path):
    head = variant(GEMMA_HEAD, tmp_path / "head")
    torch.save(read_tensors(head), head / "pytorch_model.bin")
    (head / "model.safetensors").unlink()
    (head / "training_args.bin").write_bytes(b"unused")
    hub.push("lab/head", head)
    assert plan(GEMMA, draft="lab/head").draft.method == "eagle3"
    assert hub.weights_served() == ["pytorch_model.bin"]


def test_an_adapters_hub_id_stands_for_its_base_with_it_applied(hub, versions, tmp_path):
    (old, _), (new, _) = versions
    lora = save_lora(old, tmp_path / "lora", target_modules=["v_proj"])
    first = hub.push("lab/model", old)
    hub.push("lab/model", new)
    base = {"base_model_name_or_path": "lab/model", "revision": first}
    edit_json(lora / "adapter_config.json", base)
    hub.push("lab/lora", lora)
    assert says("lab/lora") == says(old, adapter=lora)


def test_a_repository_with_a_model_and_an_adapter_says_which_runs(hub, versions, tmp_path, caplog):
    (old, _), (new, _) = versions
    both = save_lora(old, variant(new, tmp_path / "both"), target_modules=["v_proj"])
    hub.push("lab/both", both)
    assert {each.source for each in plan("lab/both").target.tensors.values()} == {str(old)}
    assert "its own weights are not read" in caplog.text
    edit_json(both / "adapter_config.json", {"base_model_name_or_path": "/content/base"})
    hub.push("lab/both", both)
    with pytest.raises(CheckpointError, match=r"without its adapter_\* files"):
        plan("lab/both")


@pytest.mark.parametrize("code", ["GatedRepo", "Forbidden"])
def test_a_gated_repository_gives_the_hubs_reason(code, hub):
    hub.push("lab/model", GEMMA)
    hub.gated["lab/model"] = code, "Your request to access this model is awaiting a review."
    with pytest.raises(CheckpointError, match=r"403 .*awaiting a review.*HF_TOKEN") as caught:
        plan("lab/model")
    assert "\n" not in str(caught.value)


def test_vocab_json_is_fetched_only_where_it_is_the_tokenizer(hub, versions, tmp_path):
    folder = variant(versions[0][0], tmp_path / "model")
    (folder / "vocab.json").write_text(json.dumps({"a": 0, "b": 1, "ab": 2}))
    (folder / "merges.txt").write_text("#version: 0.2\na b\n")
    hub.push("lab/newer", folder)
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    hub.push("lab/older", folder)
    plan("lab/newer")
    assert PromptEncoder(plan("lab/older")).encode(Request("aba", Params(raw=True))) == [2, 0]
    assert [source for source, name in hub.downloads if name == "vocab.json"] == ["lab/older"]


def test_random_weights_need_only_the_small_files(hub):
    hub.push("lab/model", GEMMA)
    assert plan("lab/model", load_format="random").target.shape == plan(GEMMA).target.shape
    assert not any("safetensors" in name for _, name in hub.downloads)
