"""benchmarks/rehearsal.py: its files at true size, and its run at a small one."""

import pytest
import torch
from transformers import Gemma4Config, Gemma4ForCausalLM

from benchmarks.rehearsal import rehearse, write_checkpoints
from benchmarks.rehearsal_files import Sizes, Values, head_tensors, target_tensors
from tests.builders import read_tensors

SMALL = Sizes(layers=6, hidden=128, heads=8, head_dim=16, vocab=2048, draft_vocab=512, vision=8)


def test_at_true_size_the_files_are_as_large_as_the_published_ones():
    target, head = (make(Sizes(), Values()).values() for make in (target_tensors, head_tensors))
    assert round(sum(tensor.nbytes for tensor in target) / 1e9, 1) == 23.3
    assert round(sum(tensor.nbytes for tensor in head) / 1e9, 2) == 4.47


def test_the_target_has_the_tensors_that_transformers_expects(tmp_path):
    target, _ = write_checkpoints(tmp_path, SMALL)
    with torch.device("meta"):
        model = Gemma4ForCausalLM(Gemma4Config.from_pretrained(target).text_config).model
    found = {
        name.removeprefix("model.language_model.").removesuffix("_shape"): (
            tensor.tolist() if name.endswith("_shape") else list(tensor.shape)
        )
        for name, tensor in read_tensors(target).items()
        if "language_model" in name and not name.endswith(("_packed", "_scale"))
    }
    assert found == {name: list(tensor.shape) for name, tensor in model.state_dict().items()}


@pytest.mark.cluster
def test_it_runs_on_ray_with_and_without_the_head(tmp_path, capsys):
    assert rehearse(tmp_path, SMALL, [])
    assert "Tokens and log-probabilities are equal" in capsys.readouterr().out
