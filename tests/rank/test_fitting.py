"""Memory: the estimate against real shards, and plans against what a device has free."""

import pytest
import torch

from dist_specdec import ConfigError
from dist_specdec.checkpoint.weights import Weights
from dist_specdec.config import pools
from dist_specdec.parallel.group import Group
from dist_specdec.planning.memory import kv_bytes, weight_bytes
from dist_specdec.planning.working_memory import working_bytes
from dist_specdec.rank import fitting, loading
from dist_specdec.tools.gpu_check.models import Gemma
from tests.builders import local, plan, random_ids, random_llama
from tests.models import mtp_models, seq2seq_models
from tests.support import CHECKPOINTS, GEMMA, GEMMA_HEAD

MIB = 2**20


ODD = {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 63}
MODELS = {
    "eagle3": lambda _: {"target": GEMMA, "draft": GEMMA_HEAD},
    "assistant": lambda _: {"target": GEMMA, "draft": CHECKPOINTS / "gemma4-tiny-assistant"},
    "dflash": lambda _: {"target": GEMMA, "draft": CHECKPOINTS / "gemma4-tiny-dflash"},
    "llama": lambda folder: {"target": random_llama(folder, **ODD)},
    "t5": lambda _: {"target": seq2seq_models.folder("t5")},
    **{
        family: lambda folder, family=family: {"target": mtp_models.Family(folder, family).folder}
        for family in ("glm4_moe", "nemotron_h")
    },
}


@pytest.mark.parametrize(
    ("model", "tp"), [("eagle3", 1), ("eagle3", 8), ("llama", 5), *((name, 3) for name in MODELS)]
)
def test_the_estimate_is_what_each_rank_reads(model, tp, tmp_path, monkeypatch):
    laid = plan(tp=tp, dtype="bfloat16", **MODELS[model](tmp_path))
    parts, read = [], Weights.read
    monkeypatch.setattr(Weights, "read", lambda *args: parts.append(read(*args)) or parts[-1])
    monkeypatch.setattr(loading, "form_groups", lambda _, rank, *__: {range(tp): Group(rank, tp)})
    for rank in range(tp):
        parts.clear()
        loading.Rank(laid, rank, torch.device("meta"), None, lambda _: None)
        estimate = weight_bytes(laid, rank, False) + weight_bytes(laid, rank, True)
        assert estimate == sum(part.nbytes for part in parts)


def test_gpu_pools_fill_what_the_fullest_rank_has_left(monkeypatch):
    monkeypatch.setattr(pools, "_DEFAULT_MEMORY", MIB)
    laid = plan(GEMMA, draft=GEMMA_HEAD, tp=2)
    fixed = working_bytes(laid) + weight_bytes(laid, 1, False) + weight_bytes(laid, 1, True)
    fixed = round(1.01 * fixed)  # for fragmentation
    grown = fitting.fit_gpus(laid, [fixed + 90 * MIB, fixed + 40 * MIB])
    assert 39 * MIB < kv_bytes(grown, 1) <= 40 * MIB
    assert grown.max_seq_len > laid.max_seq_len
    given = plan(GEMMA, tp=2, kv_cache_memory="3MiB")
    assert fitting.fit_gpus(given, [fixed, fixed]) == given


def test_the_driver_uses_the_pools_that_the_ranks_settled_on(monkeypatch, gemma):
    monkeypatch.setattr(pools, "_DEFAULT_MEMORY", MIB)
    monkeypatch.setattr(
        loading, "fit", lambda laid, *_: fitting.fit_gpus(laid, [working_bytes(laid) + 2**25])
    )
    prompt = random_ids(600)
    assert plan(GEMMA).max_seq_len < len(prompt)
    with local(GEMMA) as engine:
        assert engine.status().max_seq_len == 4096
        found = engine.generate(prompt, max_tokens=4)
    assert found.token_ids == gemma.generate(prompt, max_tokens=4).token_ids


@pytest.mark.parametrize("memory", [None, "64MiB"])
def test_a_gpu_that_is_too_small_is_named_with_the_sizes(memory):
    with pytest.raises(ConfigError, match=r"rank 1 needs .* weights.* has 32\.0 MiB free"):
        fitting.fit_gpus(plan(GEMMA, tp=2, kv_cache_memory=memory), [2**40, 32 * MIB])


def test_weights_that_cannot_fit_the_host_are_refused_before_any_is_read(monkeypatch):
    monkeypatch.setattr(fitting, "free_memory", lambda _: MIB)
    monkeypatch.setattr(Weights, "read", lambda *_: pytest.fail("a weight was read"))
    with pytest.raises(ConfigError, match=r"weights need at least .* has 1\.0 MiB free"):
        local(GEMMA)


def test_quantized_weights_are_not_expected_to_shrink(monkeypatch):
    laid = Gemma(int4=True).plan()
    codes = sum(tensor.nbytes for tensor in laid.target.tensors.values() if tensor.quantization)
    monkeypatch.setattr(fitting, "free_memory", lambda _: codes + 2**30)
    with pytest.raises(ConfigError, match="weights need at least"):
        fitting.fit(laid, Group(), torch.device("cpu"))
