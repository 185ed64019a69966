"""Checks of the kernels with which a drafter grows a tree, against the torch reference."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from dist_specdec.confidence import CHOICES, Calibration
from dist_specdec.kernels.batch import BRANCHING_FIELDS, Batch
from dist_specdec.kernels.interface import Kernels
from dist_specdec.kernels.sampling import Columns
from dist_specdec.kernels.search import FORK, Candidates, Quota
from dist_specdec.kernels.torch_backend import TorchKernels
from dist_specdec.kernels.transfer import upload
from dist_specdec.kernels.tree import NO_MASK, NO_PARENT, SETTINGS, DraftTree
from dist_specdec.parallel.group import Group
from dist_specdec.rank.self_check.verdicts import require_close, require_same

_TOLERANCE = 1e-5  # of scores and chances, whose logarithms and exponentials may round otherwise
# Each row's temperature, top-k and top-p. The last two truncate, which a sampler may treat apart.
_ROWS = (0, 0, 1), (0.7, 0, 1), (1, 5, 1), (1, 40, 0.9)
_UNTRUNCATED = 2

_WIDTHS = CHOICES, 3  # the candidates at each depth of a sequence
_GIVEN = 3
_NODES = 1 + sum(_WIDTHS) + _GIVEN  # of a sequence
_SEQUENCES = 2
_BUDGET = 13


def check_runners_up(kernels: Kernels, vocab: int, groups: Sequence[Group]) -> None:
    """Find the choices in logits that are split over each group, as the reference does in one."""
    reference = TorchKernels(kernels.device, kernels.dtype)
    complaint = "the drafter's choices differ from the reference's"
    for ids, scores in [_choices(kernels, vocab, group) for group in groups]:
        wanted_ids, wanted_scores = _choices(reference, vocab, Group())
        require_same([ids], [wanted_ids], complaint)
        require_close([scores], [wanted_scores], _TOLERANCE, complaint)


def check_search(kernels: Kernels) -> None:
    """Grow, select, place and accept a small batch's trees."""
    chances, *tables = _search(kernels)
    wanted_chances, *wanted_tables = _search(TorchKernels(kernels.device, kernels.dtype))
    complaint = "the tree search's result differs from the reference's"
    require_same(tables, wanted_tables, complaint)
    require_close([chances], [wanted_chances], _TOLERANCE, complaint)


def _choices(kernels: Kernels, vocab: int, group: Group) -> tuple[Tensor, Tensor]:
    """The ids and the scores that `best` finds in seeded logits. A dropped token scores 0."""
    device, generator = kernels.device, torch.Generator().manual_seed(0)
    logits = 3 * torch.randn(len(_ROWS), vocab, generator=generator)
    shares = logits.to(device).tensor_split(group.size, 1)
    widths = tuple(share.shape[1] for share in shares)
    columns = Columns(torch.arange(vocab, device=device), widths, group)
    settings = _plain_settings(len(_ROWS))
    settings["temperature"], settings["top_k"], settings["top_p"] = zip(*_ROWS, strict=True)
    roots = _tree([NO_PARENT] * len(_ROWS), settings, device)
    tallies = torch.zeros(1, vocab, dtype=torch.int32, device=device)
    results = []
    for rows in _UNTRUNCATED, len(_ROWS):
        tree = roots._replace(truncates=rows > _UNTRUNCATED)
        own, nodes = shares[group.rank][:rows].contiguous(), upload(range(rows), device)
        results.append(kernels.sampling.best(own, columns, tree, nodes, tallies))
    ids, scores = torch.cat(results).split(CHOICES, 1)
    return ids, scores.view(torch.float32).nan_to_num(nan=torch.nan, neginf=0)


def _search(kernels: Kernels) -> list[Tensor]:
    """The chances of a seeded search, and then all the tables that it makes."""
    device, search = kernels.device, kernels.search
    roots = range(0, _SEQUENCES * _NODES, _NODES)
    parents = [NO_PARENT if node == 0 else root for root in roots for node in range(_NODES)]
    tree = _tree(parents, _plain_settings(len(parents)), device)
    candidates = _candidates(device)
    above = range(1)
    for width in _WIDTHS:
        steps = [(root + above.start, len(above), root + above.stop, width) for root in roots]
        forks = np.array([(*step, *Calibration()) for step in steps], FORK)
        search.extend(tree, candidates, _words(forks, device))
        above = range(above.stop, above.stop + width)

    quotas = upload([Quota(root, sum(_WIDTHS), _GIVEN, 1, _NODES - 1) for root in roots], device)
    nodes = _SEQUENCES + _BUDGET + 1
    origins, new_parents = search.select(tree, candidates, quotas, upload([_BUDGET], device), nodes)
    verified = DraftTree(tree.tokens[origins], new_parents, tree.settings[origins], None, False)
    batch = Batch(torch.zeros(BRANCHING_FIELDS, nodes, dtype=torch.int32, device=device))
    search.place_nodes(batch, verified, None, None, 1)
    paths = search.accepted_paths(verified, torch.zeros_like(origins), None, _SEQUENCES)
    chances = candidates.chances.view(torch.float32)[None]
    return [chances, tree.tokens, tree.parents, origins, new_parents, batch.data, paths]


def _candidates(device: torch.device) -> Candidates:
    """Every node's best choice is token 0, so the given drafts, all 0, begin in the grown tree."""
    scores = torch.randn(_SEQUENCES * _NODES, CHOICES, generator=torch.Generator().manual_seed(0))
    bits = scores.sort(descending=True).values.view(torch.int32)
    choices = torch.cat([torch.arange(CHOICES, dtype=torch.int32).expand_as(bits), bits], 1)
    given = [0.5**depth for depth in range(1, 1 + _GIVEN)]
    chances = upload([1, *[0] * sum(_WIDTHS), *given] * _SEQUENCES, device, np.float32)
    return Candidates(chances.view(torch.int32), choices.to(device))


def _plain_settings(nodes: int) -> np.ndarray:
    """Greedy `SETTINGS`, each with a stream and a position of its own."""
    settings = np.zeros(nodes, SETTINGS)
    settings["top_p"] = settings["repetition_penalty"] = 1
    settings["mask"] = NO_MASK
    settings["stream"] = settings["position"] = np.arange(nodes)
    return settings


def _tree(parents: list[int], settings: np.ndarray, device: torch.device) -> DraftTree:
    """A tree whose tokens are all 0."""
    tokens = upload([0] * len(parents), device)
    return DraftTree(tokens, upload(parents, device), _words(settings, device), None, False)


def _words(records: np.ndarray, device: torch.device) -> Tensor:
    return upload(records.view(np.int32).reshape(len(records), -1), device)
