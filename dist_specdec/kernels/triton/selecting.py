"""The two kernels that choose which candidates to verify: `SearchKernels.select`.

`rank_drafts` orders each sequence's candidates, and `share_budget` cuts those orders where the
budget ends. A candidate's *place* is 0 for a root, 1 for its likeliest draft, and so on. Its *bid*
is its chance's bits, which order as the chances do, if it contends with the whole batch's drafts.
"""

import triton
import triton.language as tl

from dist_specdec.confidence import CHOICES
from dist_specdec.config.options import MAX_CHAIN, MAX_TREE
from dist_specdec.kernels.search import Quota
from dist_specdec.kernels.triton.growing import LEAST_CHANCE
from dist_specdec.kernels.triton.launching import power_of_two
from dist_specdec.kernels.triton.nodes import NO_DRAFT, NO_PARENT

PLACES = tl.constexpr(power_of_two(1 + MAX_TREE))  # that one sequence may fill
CANDIDATES = tl.constexpr(power_of_two(1 + MAX_CHAIN * CHOICES + MAX_CHAIN))  # of one sequence
_RIVALS = tl.constexpr(16)  # candidates that are compared with all the others in one step
_SEQUENCES = tl.constexpr(32)  # whose bids are read in one step
_NO_BID = tl.constexpr(-1)
_ABOVE_ALL_BIDS = tl.constexpr(0x7F800000)  # infinity's bits

_QUOTA_WORDS = tl.constexpr(len(Quota._fields))
_ROOT, _GROWN, _GIVEN, _LEAST, _MOST = map(tl.constexpr, range(len(Quota._fields)))


@triton.jit
def _graft(tokens: tl.tensor, parents: tl.tensor, chances: tl.tensor, quota: tl.tensor) -> None:
    """As `graft` in best_first.py. It works on copies, and writes them back at the end."""
    root = tl.load(quota + _ROOT)
    first_given = root + 1 + tl.load(quota + _GROWN)
    end = first_given + tl.load(quota + _GIVEN)
    node = root + 1 + tl.arange(0, CANDIDATES)
    inside = node < end
    new_tokens = tl.load(tokens + node, inside, NO_DRAFT)
    new_parents = tl.load(parents + node, inside, NO_PARENT)
    new_chances = tl.load(chances + node, inside, 0).to(tl.float32, bitcast=True)
    parent = root
    chance = tl.load(chances + root).to(tl.float32, bitcast=True)
    for given in range(first_given, end):
        token = tl.load(tokens + given)
        own = tl.load(chances + given).to(tl.float32, bitcast=True)
        chance = tl.where((token != NO_DRAFT) & (own >= LEAST_CHANCE), tl.minimum(chance, own), 0.0)
        is_twin = (node < first_given) & (new_parents == parent) & (new_tokens == token)
        twin = tl.min(tl.where(is_twin & (token != NO_DRAFT), node, given), 0)
        new_parents = tl.where(node == given, parent, new_parents)
        new_tokens = tl.where((node == given) & (twin != given), NO_DRAFT, new_tokens)
        new_chances = tl.where(node == given, 0.0, new_chances)
        new_chances = tl.where(node == twin, tl.maximum(new_chances, chance), new_chances)
        parent = twin
    tl.debug_barrier()  # every thread has read the given drafts
    tl.store(tokens + node, new_tokens, inside)
    tl.store(parents + node, new_parents, inside)
    tl.store(chances + node, new_chances.to(tl.int32, bitcast=True), inside)
    tl.debug_barrier()  # and now sees what the others wrote


@triton.jit(do_not_specialize=["tokens", "parents", "chances", "quotas"])
def rank_drafts(
    ranked: tl.tensor,
    bids: tl.tensor,
    places: tl.tensor,
    tokens: tl.tensor,
    parents: tl.tensor,
    chances: tl.tensor,
    quotas: tl.tensor,
) -> None:
    """Graft one sequence's given chain, and order its candidates.

    `ranked` and `bids` are `[sequences, PLACES]`: the candidate in each place, and its bid.
    `places` is `[candidates]`, and is written for drafts only.
    """
    sequence = tl.program_id(0)
    quota = quotas + sequence * _QUOTA_WORDS
    _graft(tokens, parents, chances, quota)
    root = tl.load(quota + _ROOT)
    end = root + 1 + tl.load(quota + _GROWN) + tl.load(quota + _GIVEN)
    node = root + 1 + tl.arange(0, CANDIDATES)
    own = tl.load(chances + node, node < end, _NO_BID)
    ahead = tl.zeros((CANDIDATES, _RIVALS), tl.int32)
    for first in range(root + 1, end, _RIVALS):
        rival = first + tl.arange(0, _RIVALS)[None, :]
        theirs = tl.load(chances + rival, rival < end, _NO_BID)
        wins_tie = (theirs == own[:, None]) & (rival < node[:, None])
        ahead += ((theirs > own[:, None]) | wins_tie).to(tl.int32)
    place = 1 + tl.sum(ahead, 1)

    least, most = tl.load(quota + _LEAST), tl.load(quota + _MOST)
    ranked += sequence * PLACES
    bids += sequence * PLACES
    eligible = (node < end) & (place <= most)
    tl.store(places + node, place, node < end)
    tl.store(ranked, root)
    tl.store(ranked + place, node, eligible)
    tl.store(bids + place, own, eligible & (place > least))
    every = tl.arange(0, PLACES)
    tl.store(bids + every, _NO_BID, (every <= least) | (every > most))


@triton.jit
def _some_bids(bids: tl.tensor, first: tl.tensor, sequences: tl.tensor) -> tl.tensor:
    """`[_SEQUENCES, PLACES]` bids, from the `first` sequence on."""
    sequence = first + tl.arange(0, _SEQUENCES)[:, None]
    offset = sequence * PLACES + tl.arange(0, PLACES)[None, :]
    return tl.load(bids + offset, sequence < sequences, _NO_BID)


@triton.jit
def _bids_from(bids: tl.tensor, sequences: tl.tensor, lowest: tl.tensor) -> tl.tensor:
    """The number of bids that are `lowest` or more."""
    counts = tl.zeros((_SEQUENCES, PLACES), tl.int32)
    for first in range(0, sequences, _SEQUENCES):
        counts += (_some_bids(bids, first, sequences) >= lowest).to(tl.int32)
    return tl.sum(tl.sum(counts, 1), 0)


@triton.jit
def _price(bids: tl.tensor, sequences: tl.tensor, spare: tl.tensor) -> tl.tensor:
    """A value that at least `spare` bids reach and at most `spare` exceed, by bisection."""
    low = tl.zeros((), tl.int32)
    high = tl.full((), _ABOVE_ALL_BIDS, tl.int32)
    while low < high:
        middle = high - (high - low) // 2
        count = _bids_from(bids, sequences, middle)
        low = tl.where(count >= spare, middle, low)
        high = tl.where(count == spare, middle, tl.where(count < spare, middle - 1, high))
    return low


@triton.jit(
    do_not_specialize=["parents", "quotas", "budget", "sequences", "nodes", "last_candidate"]
)
def share_budget(
    origins: tl.tensor,
    new_parents: tl.tensor,
    ranked: tl.tensor,
    bids: tl.tensor,
    places: tl.tensor,
    parents: tl.tensor,
    quotas: tl.tensor,
    budget: tl.tensor,
    sequences: tl.tensor,
    nodes: tl.tensor,
    last_candidate: tl.tensor,
) -> None:
    """Share out the budget, and write the tree to verify. It is one program."""
    spare = tl.load(budget)
    for first in range(0, sequences, _SEQUENCES):
        sequence = first + tl.arange(0, _SEQUENCES)
        least = tl.load(quotas + sequence * _QUOTA_WORDS + _LEAST, sequence < sequences, 0)
        spare -= tl.sum(least, 0)
    price = _price(bids, sequences, spare)
    room_for_ties = spare - _bids_from(bids, sequences, price + 1)

    written = tl.zeros((), tl.int32)
    place = tl.arange(0, PLACES)[None, :]
    for first in range(0, sequences, _SEQUENCES):
        sequence = first + tl.arange(0, _SEQUENCES)
        least = tl.load(quotas + sequence * _QUOTA_WORDS + _LEAST, sequence < sequences, 0)
        own = _some_bids(bids, first, sequences)
        ties = tl.sum((own == price).to(tl.int32), 1)
        room = tl.maximum(room_for_ties - (tl.cumsum(ties, 0) - ties), 0)
        drafts = least + tl.sum((own > price).to(tl.int32), 1) + tl.minimum(ties, room)
        sizes = tl.where(sequence < sequences, 1 + drafts, 0)
        root = (written + tl.cumsum(sizes, 0) - sizes)[:, None]
        chosen = (place < sizes[:, None]) & (root + place < nodes)
        origin = tl.load(ranked + sequence[:, None] * PLACES + place, chosen, 0)
        parent = tl.load(parents + origin, chosen & (place > 0), 0)
        old_root = tl.load(ranked + sequence * PLACES, sequence < sequences, 0)[:, None]
        parent_place = tl.load(places + parent, chosen & (place > 0) & (parent != old_root), 0)
        tl.store(origins + root + place, origin, chosen)
        new_parent = tl.where(place > 0, root + parent_place, NO_PARENT)
        tl.store(new_parents + root + place, new_parent, chosen)
        room_for_ties -= tl.sum(ties, 0)
        written += tl.sum(sizes, 0)
    for first in range(written, nodes, CANDIDATES):
        left_over = first + tl.arange(0, CANDIDATES)
        tl.store(origins + left_over, last_candidate, left_over < nodes)
        tl.store(new_parents + left_over, NO_PARENT, left_over < nodes)
