"""Checks of the kernels that join a round's passes: sampling, searching, and moving rows."""

import random
from collections.abc import Callable, Iterator
from itertools import product

import torch
from torch import Tensor

from dist_specdec.confidence import CHOICES
from dist_specdec.config.options import MAX_CHAIN
from dist_specdec.config.sharding import share
from dist_specdec.kernels.interface import Kernels
from dist_specdec.kernels.sampling import Columns
from dist_specdec.kernels.tree import DraftTree
from dist_specdec.parallel.group import Group
from dist_specdec.tools.gpu_check.kernels.cases import HIDDEN, VOCAB, Case
from dist_specdec.tools.gpu_check.kernels.comparison import (
    FP32,
    expect_close,
    expect_same,
    reference,
)
from dist_specdec.tools.gpu_check.kernels.search import sharing, whole_search
from dist_specdec.tools.gpu_check.kernels.trees import (
    Node,
    make_tree,
    random_round,
    stream_that_favours,
    with_biases,
)

# A threshold is put beside no smaller a chance, which the rounding of a sum of them could hide.
_LEAST_CHANCE = 1e-6


def cases(device: torch.device, full: bool) -> Iterator[Case]:
    """Named checks that raise AssertionError. `full` adds gemma4-31B's shapes, for a GPU."""

    def case(name: str, check: Callable[..., None], *details: object) -> Case:
        def run() -> None:
            from dist_specdec.kernels.triton.backend import TritonKernels

            torch.manual_seed(0)
            with device:
                check(TritonKernels(device, FP32), *details)

        return name, run

    yield case("sample", random_settings, 6, 23, 1, False)
    yield case("sample, truncated", random_settings, 8, 23, 1, True)
    yield case("sample on 3 ranks", random_settings, 2, 8000, 3, False)
    yield case("sample on 3 ranks, truncated", random_settings, 2, 2600, 3, True)
    for spread in "peaked", "tied":
        yield case(f"thresholds, {spread}", thresholds, spread, 4200, [2, 2900])
    yield case("sample ties, infinities and NaN", odd_logits, 11)
    yield case("runners-up on 3 ranks", random_settings, 1, 23, 3, False, True)
    yield case("runners-up, truncated", random_settings, 2, 2100, 1, True, True)
    yield case("biased runners-up on 2 ranks", random_settings, 3, 23, 2, False, True, True)
    yield case("biased sample, truncated", random_settings, 3, 23, 1, True, False, True)
    yield case("distant runners-up", distant_runners_up, 300, 0.15)
    yield case("accept", acceptance, 12)
    yield case("tree search, deep", whole_search, 1, MAX_CHAIN)
    yield case("tree search", whole_search, 5, 2)
    yield case("tree search, sharing a budget", sharing, 36)
    yield case("copy rows", row_copies, 1100)
    if not full:
        return
    for ranks, truncates in product((1, 3, 8), (False, True)):
        where = f"on {ranks} ranks, 31B" + (", truncated" if truncates else "")
        yield case(f"sample {where}", random_settings, 13, VOCAB, ranks, truncates)
        yield case(f"runners-up {where}", random_settings, 13, VOCAB, ranks, truncates, True)
    yield case("biased sample on 3 ranks, 31B", random_settings, 13, VOCAB, 3, False, False, True)
    for spread in SPREADS:
        yield case(f"thresholds, {spread}, 31B", thresholds, spread, VOCAB, [1, 64, 1000, 200_000])
    yield case("sample ties, infinities and NaN, 31B", odd_logits, VOCAB)
    for temperature in 1, 0.1:
        name = f"distant runners-up at temperature {temperature}, 31B"
        yield case(name, distant_runners_up, VOCAB, temperature)
    for sequences, depth in (32, MAX_CHAIN), (4096, 1):
        yield case(f"tree search of {sequences} sequences", whole_search, sequences, depth)
    yield case("copy rows, 31B", row_copies, 3 * HIDDEN)


class _RankInTurn(Group):
    """One of some ranks that run one after another. Only the last gets a true all-gather."""

    def __init__(self, rank: int, size: int, sent: list[Tensor]) -> None:
        super().__init__(rank, size)
        self._sent = sent

    def all_gather(self, x: Tensor) -> Tensor:
        self._sent.append(x.clone())
        return torch.stack(self._sent + [self._sent[0]] * (self.size - len(self._sent)))


def _sample(
    kernels: Kernels,
    logits: Tensor,
    tree: DraftTree,
    ids: Tensor | None = None,
    nodes: Tensor | None = None,
    tallies: Tensor | None = None,
    biases: Tensor | None = None,
    ranks: int = 1,
    runners_up: bool = False,
) -> Tensor:
    """`sample`, or `best`, of whole rows of logits, as the last of `ranks` gets it."""
    pick = kernels.sampling.best if runners_up else kernels.sampling.sample
    ids = torch.arange(logits.shape[1]) if ids is None else ids
    tallies = torch.zeros(1, 1, dtype=torch.int32) if tallies is None else tallies
    widths = tuple(len(share(len(ids), rank, ranks)) for rank in range(ranks))
    sent: list[Tensor] = []
    for rank, own in enumerate(logits.split(list(widths), 1)):
        columns = Columns(ids, widths, _RankInTurn(rank, ranks, sent))
        chosen = pick(own.contiguous(), columns, tree, nodes, tallies, biases)
    return chosen


def random_settings(
    kernels: Kernels,
    sequences: int,
    vocab: int,
    ranks: int,
    truncates: bool,
    runners_up: bool = False,
    biased: bool = False,
) -> None:
    """Check every setting in one call. On several ranks it is a drafter's: some nodes and ids.

    With `runners_up` the call is `best`, and otherwise `sample`. With `biased` it gets biases.
    """
    rng = random.Random(vocab)
    ids = torch.arange(vocab)
    if ranks > 1:
        ids = ids[ids % 5 != 2]
    likely = rng.sample(range(len(ids)), 3)
    tree, tallies = random_round(rng, sequences, vocab, ids[likely].tolist(), truncates)
    nodes = torch.randperm(len(tree.tokens))[1:].int() if ranks > 1 else None
    logits = 2 * torch.randn(len(tree.tokens if nodes is None else nodes), len(ids))
    logits[:, likely] = logits.amax(1, keepdim=True) + torch.rand(len(logits), len(likely))
    biases = None
    if biased:
        tree, biases = with_biases(tree, sequences, vocab)
    arguments = logits, tree, ids, nodes, tallies, biases
    found = _sample(kernels, *arguments, ranks, runners_up)
    exact = _sample(reference(kernels), *arguments, 1, runners_up)
    if runners_up:
        _expect_choices(found, exact)
    else:
        expect_same(found, exact, "from torch's")


def _expect_choices(found: Tensor, exact: Tensor) -> None:
    """Compare two results of `best`. The noise may round otherwise, with another logarithm."""
    expect_same(found[:, :CHOICES], exact[:, :CHOICES], "among the choices' ids")
    scores, exact_scores = (x[:, CHOICES:].view(torch.float32).nan_to_num() for x in (found, exact))
    expect_close(scores, exact_scores, 1e-5, 1e-6)


def distant_runners_up(kernels: Kernels, vocab: int, temperature: float) -> None:
    """Check `best` where a few tokens have nearly all the mass, and where a rule leaves few.

    At a low temperature the runners-up trail by more than noise can make up, but still count.
    """
    logits = torch.randn(vocab)
    logits[[1, vocab // 2, vocab - 1]] = torch.tensor([14, 12.5, 13.99])
    isolated = logits - 80 * (logits < 10)
    rules: list[Node] = [
        {"top_k": 5},
        {"top_k": CHOICES + 1},
        {"top_k": vocab},
        {"top_p": 0.97},
        {"top_p": 0.999, "top_k": 40},
        {"min_p": 1e-60},
    ]
    rules_for_isolated: list[Node] = [{"top_k": 3}, {"top_k": 5}, {"min_p": 1e-300}]
    tree = make_tree([rule | {"temperature": temperature} for rule in rules + rules_for_isolated])
    rows = torch.stack([logits] * len(rules) + [isolated] * len(rules_for_isolated))
    _expect_choices(
        _sample(kernels, rows, tree, runners_up=True),
        _sample(reference(kernels), rows, tree, runners_up=True),
    )


SPREADS: dict[str, Callable[[Tensor], Tensor]] = {  # from normal values to logits
    "flat": lambda x: x,
    "peaked": lambda x: 3 * x,
    "hot": lambda x: x / 4096,
    "tied": lambda x: (x / 2).round(),
}


def thresholds(kernels: Kernels, spread: str, vocab: int, counts: list[int]) -> None:
    """Check that each rule keeps the last token that it should, and not the one after.

    Each rule is set to keep each of `counts` tokens, and the noise favours those two in turn.
    """
    logits = SPREADS[spread](torch.randn(vocab)) + 0.0
    ordered, order = logits.double().sort(descending=True, stable=True)
    chances = ordered.softmax(0)
    rules: list[tuple[Node, int]] = []  # with the number of tokens that each keeps
    for wanted in counts:
        count = min(wanted, int((chances >= _LEAST_CHANCE).sum()))
        mass = float(chances[:count].sum() - chances[count - 1] / 2)
        rules += [({"top_k": count}, count), ({"top_p": mass}, count)]
        for top_k in count + 1, min(3 * count, vocab):
            rules.append(({"top_k": top_k, "top_p": mass / float(chances[:top_k].sum())}, count))
        if ordered[count] < ordered[count - 1]:
            between = ordered[count - 1 : count + 1].mean() - ordered[0]
            rules.append(({"min_p": float(between.exp())}, count))
    favoured = [(rule, int(order[kept + offset])) for rule, kept in rules for offset in (-1, 0)]
    nodes = [
        rule | {"temperature": 1, "stream": stream_that_favours(id_)} for rule, id_ in favoured
    ]
    chosen = _sample(kernels, logits.expand(len(nodes), -1), make_tree(nodes)).tolist()
    for index, (rule, id_) in enumerate(favoured):
        if (chosen[index] == id_) != (index % 2 == 0):
            raise AssertionError(f"{rule} keeps too {'many' if index % 2 else 'few'} tokens")


def odd_logits(kernels: Kernels, vocab: int) -> None:
    """Check that ties go to the lowest id, that +inf wins, and that NaN and -inf lose."""
    logits = torch.full((5, vocab), -1.0)
    logits[0, [2, 3, vocab - 1]] = torch.tensor([-0.0, 0.0, 0.0])
    logits[1, [4, vocab - 2]] = torch.inf
    logits[2] = -torch.inf
    logits[3:] = torch.nan
    logits[4, vocab - 1] = -1e30
    expected = torch.tensor([2, 4, 0, 0, vocab - 1], dtype=torch.int32)
    sharp: list[Node] = [{}, {"temperature": 1, "top_k": 1}, {"temperature": 1, "top_p": 1e-9}]
    for node in sharp:
        found = _sample(kernels, logits, make_tree([node] * len(logits)))
        expect_same(found, expected, f"with {node}")
    loose: list[Node] = [{"temperature": 1}, {"temperature": 1, "min_p": 0.5}]
    for node in loose:
        found = _sample(kernels, logits[1:], make_tree([node] * len(logits[1:])))
        expect_same(found, expected[1:], f"with {node}")
    tree = make_tree([node for node in ({}, *loose) for _ in logits])
    rows = logits.repeat(1 + len(loose), 1)
    _expect_choices(
        _sample(kernels, rows, tree, runners_up=True),
        _sample(reference(kernels), rows, tree, runners_up=True),
    )


def acceptance(kernels: Kernels, sequences: int) -> None:
    rng, likely = random.Random(0), [1, 6]
    tree, tallies = random_round(rng, sequences, 9, likely, truncates=False)
    chosen = torch.tensor(rng.choices(likely, k=len(tree.tokens)), dtype=torch.int32)
    exact = tallies.clone()
    reference(kernels).sampling.accept(tree, chosen, exact)
    kernels.sampling.accept(tree, chosen, tallies)
    expect_same(tallies, exact, "from torch's")


def row_copies(kernels: Kernels, width: int) -> None:
    """Check `copy_rows` and `take_rows` on whole tensors, on some columns, and on one."""
    source = torch.randn(6, width + 7)
    written = torch.tensor([4, -1, 0, 7, 2, 5], dtype=torch.int32)
    read = torch.tensor([5, 1, -1, 1, 0, 3], dtype=torch.int32)
    views: list[tuple[slice | int, slice | int]] = [  # the columns written, and those read
        (slice(None), slice(None)),
        (slice(3, 3 + width), slice(1, 1 + width)),
        (2, 5),
    ]
    for (into, out_of), rows in product(views, product([None, written], [None, read])):
        found = torch.randn(8, width + 7)
        exact = found.clone()
        kernels.copy_rows(found[:, into], source[:, out_of], *rows)
        reference(kernels).copy_rows(exact[:, into], source[:, out_of], *rows)
        expect_same(found, exact, "from torch's")
    for (_, out_of), taken in product(views, [None, read.abs()[1:], read[:0]]):
        words = source.view(torch.int32)[:, out_of]
        found = kernels.take_rows(words, taken)
        expect_same(found, words if taken is None else words[taken], "from indexing")
        if not found.is_contiguous():
            raise AssertionError("the rows taken are not contiguous")
