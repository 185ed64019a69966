"""Checks of latent attention's Triton kernels, which `test_triton_interpreted.py` runs."""

from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch

from dist_specdec.rank.self_check import replay
from dist_specdec.tools.gpu_check import latent
from tests.builders import local, random_ids
from tests.kernels.triton_degrees import CPU, backend, few_programs
from tests.models import latent_models
from tests.models.oracles import WHOLE_ROWS, assert_matches

CASES = dict(latent.cases(CPU, full=False))
# Changes that cut DeepSeek-V3.2's layer down.
TINY = latent_models.LATENT | {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "index_n_heads": 4,
    "index_head_dim": 12,
    "index_topk": 20,
}


def crowded_latent_attention():
    """Several spans a lane, several lanes a program and rows in turns, with few keys."""
    from dist_specdec.kernels.triton import attention, lanes, latent_attention

    with (
        patch.multiple(latent_attention, _SPAN=32, _LANES=2),
        patch.object(attention, "_MAX_PROGRAMS", 1),
        patch.object(lanes, "SCRATCH_BYTES", 1500),
    ):
        CASES["choose keys, float8, bfloat16"]()
        CASES["trees of chosen keys, bfloat16"]()
        with patch.object(lanes, "SCRATCH_BYTES", 25000):
            CASES["attend to latents, bfloat16"]()


def a_sparse_latent_engine_matches_transformers():
    changes = latent_models.INDEXER | {"num_hidden_layers": 1, "index_topk": 5}
    with TemporaryDirectory() as name, few_programs():
        folder, model = latent_models.deepseek(Path(name), "deepseek_v32", **changes)
        with local(folder, kernels="triton", max_seq_len=32) as engine:
            assert engine.status().ranks[0].kernels == "triton"
            assert_matches(engine.generate(random_ids(7), max_tokens=2, **WHOLE_ROWS), model)


def a_latent_layer_passes_the_check_at_a_start():
    """On a GPU, gpu-check's cases run with a default device that is not the CPU."""
    with torch.device("meta"), few_programs(), patch.object(replay, "_REPLAYS", 1):
        latent.whole_layer(backend(), TINY, {"max_batch_tokens": 3})


CHECKS = CASES | {
    check.__name__: check
    for check in (
        crowded_latent_attention,
        a_sparse_latent_engine_matches_transformers,
        a_latent_layer_passes_the_check_at_a_start,
    )
}
