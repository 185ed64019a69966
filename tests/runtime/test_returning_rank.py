"""A real rank that returns serves only with the same weights and arithmetic."""

import os
import shutil

import pytest
import torch

from dist_specdec import EngineError, RequestError
from dist_specdec.checkpoint import tensor_file
from dist_specdec.checkpoint.checksums import Checksums
from dist_specdec.checkpoint.weights import Weights
from dist_specdec.kernels import selection
from dist_specdec.kernels.native.build import Unavailable
from dist_specdec.rank.loading import Rank
from dist_specdec.rank.proof import describe_arithmetic
from tests.builders import local, plan, random_ids
from tests.client.test_update_weights import WITH_MTP, lora
from tests.runtime.updates import (
    PARAMS,
    REQUESTS,
    answers,
    linked,
    outputs,
    tuned,
)
from tests.support import CHECKPOINTS, GEMMA, GEMMA_HEAD

pytestmark = pytest.mark.native
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def expected():
    with local(GEMMA) as engine:
        return answers(engine)


@pytest.fixture
def unsampled(monkeypatch):
    """Stamps sample no values, as if these small files were so large that they missed a change."""
    monkeypatch.setattr(tensor_file, "_SAMPLE_BYTES", 0)


def copy(source, folder):
    return shutil.copytree(source, folder, copy_function=shutil.copyfile)


def nudge(folder, ending):
    """Flip a bit of the last value of one tensor, and keep the file's modification time."""
    files = map(tensor_file.TensorFile, sorted(folder.glob("*.safetensors")))
    file, name = next((f, name) for f in files for name in f.entries if name.endswith(ending))
    path, entry, status = file.path, file.entries[name], file.path.stat()
    data_bytes = max(each.data_offsets[1] for each in file.entries.values())
    content = bytearray(path.read_bytes())
    content[len(content) - data_bytes + entry.data_offsets[1] - 2] ^= 0x40
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_a_touched_target_and_a_new_drafter_are_taken_but_one_other_weight_is_not(
    expected, tmp_path, unsampled
):
    target, head = copy(GEMMA, tmp_path / "target"), copy(GEMMA_HEAD, tmp_path / "head")
    with linked(target, draft=head) as (engine, ranks):
        for file in target.iterdir():
            file.touch()
        tuned(GEMMA_HEAD, head)
        ranks.kill(1)
        assert answers(engine) == expected and engine.status().restarts == 1

        nudge(target, "layers.3.mlp.down_proj.weight")
        ranks.kill(1)
        with pytest.raises(EngineError, match=rf"rank 1 on \S+ cannot .*checksum.*{target} has"):
            engine.generate([1, 2, 3])


def test_an_update_reads_a_save_that_keeps_the_modification_time(tmp_path, unsampled):
    target = copy(GEMMA, tmp_path / "target")
    with linked(target, tp=1) as (engine, ranks):
        before = answers(engine)
        nudge(target, "layers.3.input_layernorm.weight")
        engine.update_weights(target)
        after = answers(engine)
        ranks.kill(0)
        assert answers(engine) == after != before and engine.status().restarts == 1


def test_a_rank_that_cannot_build_its_kernels_again_does_not_serve(monkeypatch):
    def unavailable():
        raise Unavailable("the compiler is gone")

    with linked(GEMMA) as (engine, ranks):
        monkeypatch.setattr(selection, "load_library", unavailable)
        ranks.kill(0)
        with pytest.raises(EngineError, match=r"rank 0 on .*backend is 'torch'.* from 'native'"):
            engine.generate([1, 2, 3])


def checksum(target, **options):
    checkpoint, checksums = plan(target, **options).target, Checksums()
    weights = Weights(checkpoint, CPU, lambda _: None, checksums)
    for name in checkpoint.tensors:
        weights.matrix(name, torch.float32)
    return checksums.of_target(checkpoint)


def test_the_checksum_covers_adapters_and_scales_but_no_path(tmp_path):
    adapter = lora(tmp_path / "lora", 1)
    before = checksum(GEMMA, adapter=adapter)
    nudge(adapter, "lora_B.weight")
    assert len({checksum(GEMMA), before, checksum(GEMMA, adapter=adapter)}) == 3

    quantized = copy(CHECKPOINTS / "gemma4-tiny-int4", tmp_path / "int4")
    before = checksum(quantized)
    assert before == checksum(CHECKPOINTS / "gemma4-tiny-int4")
    nudge(quantized, "weight_scale")
    assert checksum(quantized) != before


def test_torchs_version_counts_only_where_torch_computes(tmp_path):
    def names_torch(target, kernels="native", **options):
        return torch.__version__ in describe_arithmetic(plan(target, **options), kernels, CPU)

    assert not names_torch(GEMMA) and not names_torch(GEMMA, quantize="int4", draft=GEMMA_HEAD)
    assert names_torch(GEMMA, "torch") and not names_torch(WITH_MTP, tokenizer_path=GEMMA)
    assert names_torch(GEMMA, adapter=lora(tmp_path / "lora", 1))


@pytest.mark.parametrize("options", [{}, {"max_batch": 3, "tree": 6}], ids=str)
def test_trials_leave_real_ranks_outputs_unchanged(expected, monkeypatch, options):
    step, bad = Rank.step, random_ids(30, 99)

    def crashing(rank, sent):
        if any(work.new_tokens == bad for work in sent.work):
            raise IndexError("out of range")
        return step(rank, sent)

    monkeypatch.setattr(Rank, "step", crashing)
    with linked(GEMMA, draft=GEMMA_HEAD, tp=1, **options) as (engine, ranks):
        with ranks.gate.shut():
            streams = [engine.stream(**request, **PARAMS) for request in REQUESTS[:2]]
            ranks.gate.await_arrival()
            stream = engine.stream(bad)
        with pytest.raises(RequestError, match=r"crashes a rank.*IndexError"):
            list(stream)
        assert all(map(list, streams))
        assert outputs([each.result for each in streams]) == expected[:2]
        assert engine.status().restarts == 2
