"""What `update_weights` accepts and refuses, with each kind of drafter and way of loading."""

import json
import os
import shutil
from dataclasses import replace
from typing import ClassVar

import pytest
import torch
from safetensors.torch import save_file

from dist_specdec import CheckpointError, ConfigError
from dist_specdec.config.request import make_request
from dist_specdec.planning.fingerprint import fingerprint
from dist_specdec.planning.memory import weight_bytes
from dist_specdec.planning.updating import plan_update
from dist_specdec.rank import loading, room
from dist_specdec.results import RankInfo
from dist_specdec.text.prompts import PromptEncoder
from dist_specdec.tools.gpu_check.models import Gemma
from tests.builders import DROP, EMBEDDING, edit_json, local, plan, read_json, read_tensors, variant
from tests.rank.gpu_memory import META, traced_gpu
from tests.runtime.updates import (
    PARAMS,
    REQUESTS,
    answers,
    outputs,
    tuned,
)
from tests.support import CHECKPOINTS, GEMMA, GEMMA_HEAD

ASSISTANT, DFLASH = (CHECKPOINTS / f"gemma4-tiny-{name}" for name in ("assistant", "dflash"))
WITH_MTP = CHECKPOINTS / "glm4-moe-tiny"
QUERIES = "model.language_model.layers.0.self_attn.q_proj"


def behaviour(engine):
    """The outputs, the drafts that led to them, and the fingerprint."""
    results = engine.generate_many(REQUESTS, **PARAMS, trace=True)
    return outputs(results), [result.trace for result in results], engine.status().fingerprint


def started_on(target, **options):
    with local(target, chain=3, **options) as engine:
        return behaviour(engine)


def lora(folder, seed):
    generator = torch.Generator().manual_seed(seed)
    parts = {"A": torch.randn(4, 96, generator=generator), "B": torch.full((128, 4), 0.02)}
    folder.mkdir()
    tensors = {f"base_model.model.{QUERIES}.lora_{k}.weight": v for k, v in parts.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "base_model_name_or_path": str(GEMMA)}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("draft", "options"),
    [(ASSISTANT, {"quantize": "int8"}), (DFLASH, {"dtype": "bfloat16"})],
    ids=["assistant-int8", "dflash-bf16"],
)
def test_a_drafter_borrows_from_the_new_target_and_needs_none_of_its_files(
    draft, options, tmp_path
):
    new = tuned(GEMMA, tmp_path / "new")
    expected = started_on(new, draft=draft, **options)
    for file in [*new.glob("tokenizer*"), new / "chat_template.jinja"]:  # trainers often save none
        file.unlink()
    copy = shutil.copytree(draft, tmp_path / "draft")
    with local(GEMMA, draft=copy, chain=3, **options) as engine:
        assert behaviour(engine) != expected  # and its rounds are now recorded
        shutil.rmtree(copy)
        engine.update_weights(new)
        assert behaviour(engine) == expected


def test_mtp_modules_come_with_the_target(tmp_path):
    options = {"method": "mtp", "tokenizer_path": GEMMA}
    new = tuned(WITH_MTP, tmp_path / "new")
    with local(WITH_MTP, chain=3, **options) as engine:
        with pytest.raises(ConfigError, match="updated with the target"):
            engine.update_weights(draft=new)
        engine.update_weights(new)
        assert behaviour(engine) == started_on(new, **options)


def test_a_new_drafter_changes_the_drafts_alone_and_needs_none_of_the_targets_files(tmp_path):
    head, target = tuned(GEMMA_HEAD, tmp_path / "head"), variant(GEMMA, tmp_path / "target")
    with local(target, draft=GEMMA_HEAD, chain=3) as engine:
        before = behaviour(engine)
        shutil.rmtree(target)
        engine.update_weights(draft=head)
        after = behaviour(engine)
    assert after == started_on(GEMMA, draft=head)
    assert [old == new for old, new in zip(before, after, strict=True)] == [True, False, True]


def test_the_adapter_option_stays_until_a_target_brings_its_own(tmp_path):
    first, second = lora(tmp_path / "first", 1), lora(tmp_path / "second", 2)
    new = tuned(GEMMA, tmp_path / "new")
    with local(GEMMA, adapter=first, chain=3) as engine:
        engine.update_weights(new)
        assert behaviour(engine) == started_on(new, adapter=first)
        engine.update_weights(second)
        assert behaviour(engine) == started_on(GEMMA, adapter=second)


class Counted:
    made: ClassVar[list] = []

    def __init__(self, device):
        self.made.append(self)

    def propose(self, requests):
        return [request.tokens[-request.count :] for request in requests]


def test_a_drafter_of_your_own_is_made_once(tmp_path):
    with local(GEMMA, method=f"{__name__}:Counted", chain=3) as engine:
        with pytest.raises(ConfigError, match="loads its weights itself"):
            engine.update_weights(draft=GEMMA_HEAD)
        engine.update_weights(tuned(GEMMA, tmp_path / "new"))
        assert engine.generate(**REQUESTS[0], **PARAMS).stats.reached[0] > 0
    assert len(Counted.made) == 1


def edited(file, changes):
    def make(folder):
        edit_json(variant(GEMMA, folder) / file, changes)
        return {"target": folder}

    return make


def without_a_tensor(folder):
    return {"target": variant(GEMMA, folder, tensors={f"{QUERIES}.weight": DROP})}


def with_more_tokens(folder):
    grown = {EMBEDDING: read_tensors(GEMMA)[EMBEDDING].repeat(2, 1)}
    return {"target": variant(GEMMA, folder, {"text_config.vocab_size": 2048}, grown)}


def truncated(folder):
    os.truncate(variant(GEMMA, folder) / "model-00002-of-00002.safetensors", 50_000)
    return {"target": folder}


def with_swapped_tokens(folder):
    vocab = read_json(GEMMA / "tokenizer.json")["model"]["vocab"]
    one, other = list(vocab)[-2:]
    swapped = vocab | {one: vocab[other], other: vocab[one]}
    return edited("tokenizer.json", {"model.vocab": swapped})(folder)


def with_another_template(folder):
    (variant(GEMMA, folder) / "chat_template.jinja").write_text("{{ messages[0].content }}")
    return {"target": folder}


REFUSED = [
    (lambda _: {"target": WITH_MTP}, "architecture is glm4_moe, and the engine's is gemma4"),
    (with_more_tokens, "vocab is 2048, and the engine's is 1024"),
    (edited("config.json", {"text_config.sliding_window": 7}), r"layers\[0\]\.window is 7"),
    (without_a_tensor, r"missing tensor layers\.0\.self_attn\.q_proj"),
    (truncated, "00002.safetensors is truncated"),
    (with_swapped_tokens, "tokenizer is not the engine's: .* has id"),
    (edited("tokenizer.json", {"model.merges": []}), "splits text differently"),
    (with_another_template, "chat template is not the engine's"),
    (edited("generation_config.json", {"eos_token_id": [1, 7]}), r"stops at tokens \[1, 7"),
    (lambda folder: {"target": folder}, "neither a checkpoint folder nor a hub id"),
    (lambda _: {"draft": DFLASH}, "method is dflash, and the engine's is eagle3"),
    (lambda folder: {"target": tuned(GEMMA, folder), "draft": GEMMA}, "method is model"),
]


class TestRefusals:
    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls):
        with local(GEMMA, draft=GEMMA_HEAD, chain=3) as engine:
            before = answers(engine), engine.status()
            yield engine
            assert (answers(engine), engine.status()) == before

    @pytest.mark.parametrize(("make", "cause"), REFUSED, ids=[cause for _, cause in REFUSED])
    def test_a_checkpoint_that_differs_in_more_than_values(self, engine, make, cause, tmp_path):
        with pytest.raises(CheckpointError, match=cause):
            engine.update_weights(**make(tmp_path / "new"))

    @pytest.mark.parametrize("sources", [{}, {"target": ""}, {"draft": {"weight": 1}}], ids=str)
    def test_a_call_that_names_no_checkpoint(self, engine, sources):
        with pytest.raises(ConfigError, match=r"needs a target|must be a folder or a hub id"):
            engine.update_weights(**sources)


def test_a_checkpoint_that_is_quantized_otherwise_is_refused(tmp_path):
    head = {"lm_head.weight": -read_tensors(GEMMA)[EMBEDDING]}  # the other has its own too
    plain = plan(variant(GEMMA, tmp_path / "plain", tensors=head))
    with pytest.raises(CheckpointError, match=r"its tensor .* as I[48] in groups"):
        plan_update(plain, PromptEncoder(plain), str(CHECKPOINTS / "gemma4-tiny-int4"), None)


def test_a_server_that_attaches_later_gets_the_engines_chat_template(tmp_path):
    first = plan(variant(GEMMA, tmp_path / "first"))
    encoder, chat = PromptEncoder(first), make_request("Hello", {})
    (variant(GEMMA, tmp_path / "bare") / "chat_template.jinja").unlink()
    bare = plan_update(first, encoder, str(tmp_path / "bare"), None)
    assert PromptEncoder(bare).encode(chat) == encoder.encode(chat)
    shutil.rmtree(tmp_path / "first")
    whole = plan_update(bare, encoder, str(GEMMA), None)
    assert PromptEncoder(whole).encode(chat) == encoder.encode(chat)


def test_the_fingerprint_follows_the_weights_and_the_arithmetic_but_no_path_or_drafter(tmp_path):
    def of(target, kernels="native", **options):
        rank = RankInfo(0, "target", "here", 1, "cpu", kernels, 1, 0)
        return fingerprint(plan(target, **options), [rank])

    assert of(GEMMA) == of(variant(GEMMA, tmp_path / "copy"), draft=GEMMA_HEAD, tp=2)
    assert of(WITH_MTP, tokenizer_path=GEMMA) == of(WITH_MTP, tokenizer_path=GEMMA, tp=2)  # experts
    embedding = read_tensors(GEMMA)[EMBEDDING]
    resaved = variant(GEMMA, tmp_path / "resaved", tensors={EMBEDDING: embedding})
    embedding[-1, -1] += 1  # as if one added token had been trained
    nudged = variant(GEMMA, tmp_path / "nudged", tensors={EMBEDDING: embedding})
    changes = [{"dtype": "bfloat16"}, {"kernels": "torch"}, {"quantize": "int8"}]
    changes += [{"kv_cache_dtype": "float8"}, {"adapter": lora(tmp_path / "lora", 1)}]
    found = [of(GEMMA), of(resaved), of(nudged), *(of(GEMMA, **change) for change in changes)]
    assert len(set(found)) == len(found)


@pytest.mark.parametrize("keeps_old", [False, True])
def test_at_the_31bs_width_an_update_takes_no_more_memory_than_is_counted(keeps_old, monkeypatch):
    old = Gemma(layers=6).plan(kernels="triton", kv_cache_memory="4GiB")
    saved = {each: replace(each, source="new") for each in old.target.tensors.values()}
    new = replace(old, target=old.target.substituting(saved), draft=old.draft.substituting(saved))
    monkeypatch.setattr(loading, "can_keep_old_weights", lambda *_: keeps_old)
    with traced_gpu(tp=1) as heaps:
        rank = loading.Rank(old, 0, META, None, lambda _: None)
        serving, starting = heaps.eager.live, heaps.eager.peak
        assert rank.stage_weights(old, new) is None
        rank.switch_weights(to_staged=True)
        assert heaps.eager.live == serving
    counted = room.bytes_to_read(old, new, 0)
    both = serving - 4 * 2**30 + counted  # KV makes room
    assert weight_bytes(old, 0, draft=False) < counted
    assert heaps.eager.peak <= max(starting, both if keeps_old else 0)


def test_a_containers_limit_counts_as_a_lack_of_room(tmp_path, monkeypatch):
    old, new = plan(GEMMA), plan(tuned(GEMMA, tmp_path / "new"))
    needed = room.bytes_to_read(old, new, 0)
    monkeypatch.setattr(room, "_CGROUP", tmp_path)
    (tmp_path / "memory.stat").write_text("anon 1000\nfile 9999999999\nshmem 24\n")
    kept = []
    for limit in ("max", needed + 1024, needed + 1023):
        (tmp_path / "memory.max").write_text(f"{limit}\n")
        kept.append(room.can_keep_old_weights(old, new, loading.Group(), torch.device("cpu")))
    assert kept == [True, True, False]
