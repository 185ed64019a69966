"""The check at a start on GPUs, driven on CPUs, with faults that strike one rank alone.

The ranks are threads with the native kernels. `test_self_check_interpreted.py` has Triton's.
"""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from dist_specdec import ConfigError
from dist_specdec.config.options import load_options
from dist_specdec.kernels import selection
from dist_specdec.kernels.native.backend import NativeKernels
from dist_specdec.kernels.native.build import Unavailable
from dist_specdec.kernels.native.experts import NativeExperts
from dist_specdec.kernels.native.partition import NativePartition
from dist_specdec.kernels.native.sampling import NativeSampling
from dist_specdec.kernels.native.search import NativeSearch
from dist_specdec.kernels.quantized import Quantized
from dist_specdec.parallel.group import Group
from dist_specdec.planning.planner import make_plan
from dist_specdec.rank.graphs import GraphPool
from dist_specdec.rank.self_check import checked_options
from tests.models import latent_models, seq2seq_models
from tests.parallel.test_all_reduce import across_hosts
from tests.support import CHECKPOINTS, GEMMA, GEMMA_HEAD

pytestmark = pytest.mark.native

CPU = torch.device("cpu")
this_thread = threading.local()


def plan(target=GEMMA, **options):
    defaults = {"target": target, "device": "cpu", "dtype": "float32", "max_batch_tokens": 120}
    return make_plan(load_options(None, defaults | options), needs_tokenizer=False)


@pytest.fixture(autouse=True)
def like_a_gpu(monkeypatch):
    monkeypatch.setattr(NativeKernels, "capturable", True)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)


def start(planned):
    """Each rank's kernels and graphs, or its ConfigError."""
    placement = planned.placement
    members = dict.fromkeys(filter(None, (placement.world, placement.target, placement.draft)))
    made = {ranks: across_hosts(len(ranks)) for ranks in members}

    @torch.inference_mode()
    def run(rank):
        this_thread.rank = rank
        groups = {ranks: made[ranks][ranks.index(rank)] for ranks in made if rank in ranks}
        try:
            options = checked_options(planned, groups, CPU)
        except ConfigError as error:
            return str(error)
        return options.kernels, options.graphs

    with ThreadPoolExecutor(len(placement.world)) as pool:
        return list(pool.map(run, placement.world))


@pytest.fixture
def spoil(monkeypatch):
    """Passes a function's result through `fault(result, *arguments)`, on rank 1 alone."""

    def patch(owner, name, fault):
        real = getattr(owner, name)

        def spoiled(*arguments, **keywords):
            result = real(*arguments, **keywords)
            return fault(result, *arguments) if this_thread.rank == 1 else result

        monkeypatch.setattr(owner, name, spoiled)

    return patch


def raising(error):
    def fault(*_):
        raise error

    return fault


SOUND = {
    "EAGLE-3 on fewer ranks": {"draft": GEMMA_HEAD, "tp": 3, "draft_tp": 2},
    "a drafter's own rank": {"draft": GEMMA_HEAD, "draft_placement": "dedicated"},
    "the assistant": {"draft": CHECKPOINTS / "gemma4-tiny-assistant"},
    "DFlash, not exact": {"draft": CHECKPOINTS / "gemma4-tiny-dflash", "tp": 2, "exact": False},
    "INT4": {"target": CHECKPOINTS / "gemma4-tiny-int4", "tp": 2, "dtype": "bfloat16"},
    "FP8 KV": {"kv_cache_dtype": "float8", "dtype": "bfloat16"},
    "experts and MTP": {"target": CHECKPOINTS / "glm4-moe-tiny", "method": "mtp"},
    "more ranks than heads": {"target": CHECKPOINTS / "glm4-moe-tiny", "tp": 6, "attention_dp": 3},
    "a drafter of a user's own": {"method": "tests.rank.test_graphs:Fickle"},
    "passes of one row": {"max_batch_tokens": 1},
}


@pytest.mark.parametrize("options", SOUND.values(), ids=SOUND)
def test_a_sound_start_keeps_its_options_and_says_nothing(options, caplog):
    planned = plan(**options)
    caplog.clear()
    assert set(start(planned)) == {("auto", True)}
    assert not caplog.messages


def test_latent_attention_and_encoders_have_stand_ins_too(tmp_path):
    latent_models.deepseek(tmp_path)
    for folder in tmp_path, seq2seq_models.folder("t5"):
        assert start(plan(folder, tp=2)) == [("auto", True)] * 2


def last_bit_among(rows):
    return lambda y, _, x, *__: y.nextafter(y + 1) if len(x) == rows else y


def last_bit_in_a_tree(y, _, queries, heads, kv, batch):
    return y.nextafter(y + 1) if batch.branches else y


def a_page_cleared(_, kernels, kv, *__):
    kv.pool[0].zero_()


WRONG_KERNELS = {
    "attention": (NativeKernels, "attend", lambda y, *_: y.roll(1, 1), "from the reference's"),
    "a NaN": (NativeKernels, "soft_cap", lambda y, *_: y * torch.nan, "from the reference's"),
    "one tile": (NativeKernels, "partial_sums", last_bit_among(32), "passes of 32 and 120 rows"),
    "one row": (NativeKernels, "partial_sums", last_bit_among(1), "passes of 1 and 120 rows"),
    "a tree": (NativeKernels, "attend", last_bit_in_a_tree, "between a tree and a chain"),
    "compaction": (NativeKernels, "keep_paths", a_page_cleared, "accepted rows are moved wrongly"),
    "the sampler": (NativeSampling, "sample", lambda ids, *_: ids.flip(0), "sampler's tokens"),
    "an error": (NativeKernels, "gated", raising(ValueError("no ptxas\nat all")), "r: no ptxas"),
    "no compiler": (selection, "load_library", raising(Unavailable("install cc")), "install cc"),
}


def test_a_kernel_that_keeps_another_groups_rows_sends_all_to_torch(spoil, caplog):
    spoil(NativePartition, "own_rows", lambda own, *_: own._replace(places=own.places.abs()))
    assert start(plan(tp=2, attention_dp=2)) == [("torch", True)] * 2
    [warning] = caplog.messages
    assert "rows are picked wrongly" in warning


@pytest.mark.parametrize("fault", WRONG_KERNELS.values(), ids=WRONG_KERNELS)
def test_one_ranks_wrong_kernel_sends_all_to_torch_with_one_warning(fault, spoil, caplog):
    *where, cause = fault
    spoil(*where)
    draft = (
        GEMMA if "tree" in cause or "keep_paths" in where else None
    )  # without one, no tree is grown or checked
    assert start(plan(tp=2, draft=draft)) == [("torch", True)] * 2
    [warning] = caplog.messages
    assert "slower torch kernels: on rank 1" in warning and cause in warning


@pytest.mark.parametrize(
    ("owner", "name", "cause"),
    [
        (NativeSampling, "best", "drafter's choices"),
        (NativeSearch, "accepted_paths", "tree search"),
    ],
)
def test_a_wrong_search_sends_a_drafters_ranks_to_torch(owner, name, cause, spoil, caplog):
    spoil(owner, name, lambda result, *_: result.flip(0))
    assert start(plan(draft=GEMMA_HEAD, tp=2, max_batch_tokens=2)) == [("torch", True)] * 2
    assert cause in caplog.messages[-1]


def one_expert_off(routing, *_):
    return routing._replace(experts=routing.experts ^ 1)


@pytest.mark.parametrize(
    ("name", "fault", "cause"),
    [
        ("route", one_expert_off, "a router's experts differ"),
        ("zero_sums", lambda sums, *_: sums.add_(1), "from the reference's"),
        ("zero_sums", lambda sums, *_: sums.add_(1e-4 * (len(sums) == 1)), "passes of 1 and 20"),
    ],
)
def test_wrong_experts_send_all_to_torch(name, fault, cause, spoil, caplog):
    spoil(NativeExperts, name, fault)
    options = {"tp": 2, "expert_parallel": 2, "max_batch_tokens": 20}
    assert start(plan(CHECKPOINTS / "glm4-moe-tiny", **options)) == [("torch", True)] * 2
    assert "on rank 1" in caplog.messages[-1] and cause in caplog.messages[-1]


def test_the_models_quantized_format_is_the_one_checked(monkeypatch):
    real = NativeKernels.pack

    def with_wrong_scales(kernels, weight, *rest):
        if isinstance(weight, Quantized) and weight.nibbles:
            weight = Quantized(weight.codes, -weight.scales, weight.zeros, weight.group)
        return real(kernels, weight, *rest)

    monkeypatch.setattr(NativeKernels, "pack", with_wrong_scales)
    assert start(plan()) == [("auto", True)]
    assert start(plan(CHECKPOINTS / "gemma4-tiny-int4")) == [("torch", True)]


def test_kernels_that_were_asked_for_by_name_do_not_fall_back(spoil):
    spoil(*WRONG_KERNELS["attention"][:3])
    first, second = start(plan(tp=2, kernels="native"))
    assert first == second and "--kernels native failed its check: on rank 1" in first


WRONG_COLLECTIVES = {
    "an all-gather": ("all_gather", lambda y, *_: y.roll(1, 0) if y.is_floating_point() else y),
    "a broadcast": ("broadcast", lambda y, *_: y * 0),
    "an all-reduce": ("all_reduce", lambda y, *_: y.nextafter(y + 1) if y.numel() > 9999 else y),
}


@pytest.mark.parametrize("name", WRONG_COLLECTIVES)
def test_a_wrong_collective_ends_the_start_on_every_rank(name, spoil):
    spoil(Group, *WRONG_COLLECTIVES[name])
    [error] = set(start(plan(tp=3, kernels="torch")))
    assert f"{name} gave a wrong result" in error


@pytest.mark.parametrize("role", ["target", "draft"])
def test_sums_in_fp64_must_be_exact_for_any_model_with_experts(role, spoil):
    spoil(Group, "all_reduce", lambda y, *_: y.float().to(y.dtype))
    models = {role: CHECKPOINTS / "glm4-moe-tiny", "tokenizer_path": GEMMA}
    [error] = set(start(plan(tp=2, kernels="torch", **models)))
    assert "an all-reduce in fp64 gave a wrong result" in error


def stale_on_rank_1(pool, program):
    """Its replays do their collectives, but keep the first one's results."""
    results = []

    def replay():
        results.append(program())
        return results[0 if this_thread.rank == 1 else -1]

    return replay


def refused_on_rank_1(pool, program):
    if this_thread.rank == 1:
        raise RuntimeError("operation not permitted when stream is capturing")
    return program


@pytest.mark.parametrize(
    ("capture", "cause"), [(stale_on_rank_1, "eager run"), (refused_on_rank_1, "not permitted")]
)
def test_one_ranks_wrong_graph_makes_all_run_eagerly(capture, cause, caplog, monkeypatch):
    monkeypatch.setattr(GraphPool, "capture", capture)
    assert start(plan(tp=2)) == [("auto", False)] * 2
    [warning] = caplog.messages
    assert "without CUDA graphs: on rank 1" in warning and cause in warning
    assert start(plan(tp=2, graphs=False)) == [("auto", False)] * 2
    assert len(caplog.messages) == 1


@pytest.mark.parametrize("remedy", ["--kernels torch", "--no-graphs"])
def test_a_fault_that_ruins_the_device_names_the_option_that_avoids_it(remedy, monkeypatch):
    def illegal_address(*_):
        monkeypatch.setattr(torch.cpu, "synchronize", raising(RuntimeError("CUDA error")))
        raise RuntimeError("an illegal memory access")

    where = (GraphPool, "capture") if remedy == "--no-graphs" else (NativeKernels, "attend")
    monkeypatch.setattr(*where, illegal_address)
    [error] = start(plan())
    assert "unusable (RuntimeError: an illegal memory access)" in error and error.endswith(remedy)


def test_a_lack_of_memory_is_not_blamed_on_the_kernels(monkeypatch):
    monkeypatch.setattr(NativeKernels, "attend", raising(torch.OutOfMemoryError()))
    with pytest.raises(torch.OutOfMemoryError):
        start(plan())
