"""The check at a start must find a fault in any of latent attention's kernels."""

import pytest
import torch

from dist_specdec.kernels.torch_backend import TorchKernels
from dist_specdec.parallel.group import Group
from dist_specdec.rank.self_check.arithmetic import check_layers
from dist_specdec.rank.self_check.stand_in import stand_ins
from dist_specdec.rank.self_check.verdicts import WrongResult
from dist_specdec.tools.gpu_check.latent import deepseek_plan
from tests.kernels.triton_latent import TINY


def reversed_columns(real, *arguments):
    return real(*arguments).flip(1)


def nothing(real, *arguments):
    pass


def the_first_keys(real, *arguments):
    """Right for as long as the indexer leaves no key out."""
    chosen = real(*arguments)
    return torch.arange(chosen.shape[1], dtype=torch.int32).expand_as(chosen)


def to_all_keys(real, queries, chosen, *rest):
    return real(queries, None, *rest)


def slightly_off_in_a_tree(real, *arguments):
    y = real(*arguments)
    return y * (1 + 2**-7) if arguments[-1].branches else y


FAULTS = [
    ("store", nothing, "a layer's result"),
    ("absorb", reversed_columns, "a layer's result"),
    ("expand", reversed_columns, "a layer's result"),
    ("select", the_first_keys, "the indexer's keys differ"),
    ("attend", to_all_keys, "attention to the indexer's keys"),
    ("attend", slightly_off_in_a_tree, "between a tree and a chain"),
    ("keep_paths", nothing, "moved wrongly"),
]


@pytest.fixture(scope="module")
def stand_in():
    plan = deepseek_plan(TINY, method="none", max_batch_tokens=24)
    (only,) = stand_ins(plan.target, Group(), False, plan.options)
    return only


@pytest.mark.parametrize(("name", "fault", "complaint"), FAULTS)
@torch.inference_mode()
def test_a_wrong_kernel_is_found(stand_in, name, fault, complaint):
    kernels = TorchKernels(torch.device("cpu"), torch.bfloat16)
    real = getattr(kernels.latent, name)
    setattr(kernels.latent, name, lambda *arguments: fault(real, *arguments))
    with pytest.raises(WrongResult, match=complaint):
        check_layers(stand_in, kernels, trees=True)
