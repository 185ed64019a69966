"""Whole rounds with trees on the Triton kernels, under Triton's interpreter."""

import threading
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pytest

from tests.builders import random_ids, random_qwen3, threaded
from tests.parallel.forked_ranks import report, run_interpreted
from tests.rank.node_logits import NodeLogits, assert_plain_bits, off_the_first_branch

# So hot that a random drafter is often right. The first tree crosses the page's and window's edge.
PARAMS = {"temperature": 3, "seed": 2, "max_tokens": 6, "trace": True}
WINDOW = {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 0}


@contextmanager
def few_programs_one_at_a_time():
    """The interpreter's time goes by the program, and it has one state for all threads."""
    from dist_specdec.kernels.triton import attention, backend, launching, matmul

    lock = threading.Lock()

    def launch(*arguments, real=backend.TritonKernels._launch, **constants):
        with lock:
            return real(*arguments, **constants)

    def one_tile(rows, matrix, dtype, real=matmul._tile):
        return real(rows, matrix, dtype)._replace(outputs=launching.power_of_two(matrix.outputs))

    with (
        patch.object(backend.TritonKernels, "_launch", launch),
        patch.object(matmul, "_tile", one_tile),
        patch.object(attention, "_MAX_PROGRAMS", 1),
    ):
        yield


def compare_nodes_with_plain_decoding():
    with TemporaryDirectory() as name, few_programs_one_at_a_time():
        target, draft = (
            random_qwen3(Path(name) / str(seed), seed, num_hidden_layers=1, **WINDOW)
            for seed in range(2)
        )
        options = {"kernels": "triton", "dtype": "bfloat16", "max_seq_len": 64}

        def run(watched, **more):
            seen = NodeLogits()
            more |= {"target_sampler": seen.sampler} if watched else {}
            with threaded(target, draft=draft, chain=3, tree=5, **options, **more) as (engine, _):
                return engine.generate(random_ids(14), **PARAMS), seen.take()

        (alone, one), (together, two) = run(True), run(True, tp=2, draft_tp=1)
        recorded, _ = run(False)
        assert recorded.trace == alone.trace == together.trace and off_the_first_branch([alone])
        assert {15, 16, 17, 18} <= set(map(len, one)) and one.keys() == two.keys()
        assert all(one[text].equal(two[text]) for text in one)
        plain = NodeLogits()
        with threaded(target, target_sampler=plain.sampler, **options) as (engine, _):
            assert_plain_bits(one, engine, plain)


@pytest.mark.slow
def test_every_node_has_the_bits_of_plain_decoding_at_tp_1_and_2():
    (failure,) = run_interpreted("tests.rank.test_trees_interpreted").values()
    assert failure is None, failure


if __name__ == "__main__":
    report({"trees": compare_nodes_with_plain_decoding})
