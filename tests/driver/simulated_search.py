"""A simulated drafter whose confidence varies and is honest, and a tree search over its choices."""

import math
from bisect import bisect
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import accumulate

from dist_specdec.confidence import CHOICES, Calibration
from dist_specdec.protocol import Choices, Drafting

VOCAB = 200
RUNNERS_UP = [0.4, 0.17, 0.09, 0.05, 0.04, 0.03, 0.02]  # their shares of the best choice's misses
_HOPELESS = 0.2  # a drafter less accurate than this is overconfident, and has no runner-up right


def next_token(prefix, seed):
    """The simulated target's, after the tokens whose hash is `prefix`."""
    return hash((seed, prefix)) % VOCAB


@cache
def _confidence(accuracy, mood):
    """The choices' scores, which are log-chances, and their true chances summed."""

    def chances(mean):
        best = mean + 0.9 * mood * min(mean, 1 - mean)
        return [best, *((1 - best) * share for share in RUNNERS_UP)]

    scores = sorted((math.log(c + 1e-9) for c in chances(max(accuracy, _HOPELESS))), reverse=True)
    return tuple(scores), list(accumulate(chances(accuracy)[: 1 if accuracy < _HOPELESS else None]))


def choices_after(prefix, seed, accuracy):
    """The best is right with a chance that averages `accuracy`."""
    scores, bounds = _confidence(accuracy, mood=hash((prefix, 1, 2)) % 11 / 5 - 1)
    right = bisect(bounds, hash((prefix,)) % 1000 / 1000)
    first = next_token(prefix, seed) - (right if right < len(bounds) else CHOICES)
    return Choices([token % VOCAB for token in range(first, first + CHOICES)], scores)


_chances = lru_cache(4096)(Calibration.chances)


@dataclass(eq=False, slots=True)
class Node:
    text: tuple  # the drafts that lead to it
    prefix: int
    chance: float

    def child(self, token, chance):
        return Node((*self.text, token), hash((self.prefix, token)), chance)


class Beam:
    """One sequence's candidates."""

    def __init__(self, work, prefix, seed, accuracy):
        self.work, self._seed, self._accuracy = work, seed, accuracy
        self.levels = [[Node((), prefix, 1.0)]]
        self.choices = {}

    def extend(self, calibration):
        offers = []
        for node in self.levels[-1]:
            own = self.choices[node.text] = choices_after(node.prefix, self._seed, self._accuracy)
            pairs = zip(own.ids, _chances(calibration, own.scores)[: self.work.width], strict=False)
            offers += [(node.chance * chance, token, node) for token, chance in pairs]
        best = sorted(offers, key=lambda offer: -offer[0])[: self.work.width]
        self.levels.append([node.child(token, chance) for chance, token, node in best])

    def candidates(self):
        """Best first, with the given branch."""
        nodes = {node.text: node for level in self.levels[1:] for node in level}
        node, search = self.levels[0][0], self.work.search
        for depth, token in enumerate(self.work.given):
            node = node.child(token, search.given_chances[depth] if search else 1)
            if node.text not in nodes or nodes[node.text].chance < node.chance:
                nodes[node.text] = node
        ranked = sorted(nodes.values(), key=lambda node: (-node.chance, len(node.text)))
        return ranked[: self.work.drafts]

    def drafting(self):
        fed = [level[0].text[-1] for level in self.levels[1:-1]] if self.work.width == 1 else []
        return Drafting(len(self.levels) - 1, fed, self.choices)


def search(step, beams):
    """Grow the beams as far as the step allows, and return the nodes that each gets verified."""
    for depth in range(max(work.chain for work in step.work)):
        growing = [beam for beam in beams if beam.work.chain > depth]
        if step.prices and depth and not any(beam.work.least for beam in growing):
            chances = [node.chance for b in beams if not b.work.least for node in b.candidates()]
            newest = [node.chance for beam in growing for node in beam.levels[-1]]
            if not step.prices.pass_pays(chances, newest):
                break
        for beam in growing:
            beam.extend(step.calibrations[depth] if step.searches else Calibration())
    ranked = [beam.candidates() for beam in beams]
    kept = [nodes[: beam.work.least] for beam, nodes in zip(beams, ranked, strict=True)]
    rest = [(n, own) for all_, own in zip(ranked, kept, strict=True) for n in all_[len(own) :]]
    rest.sort(key=lambda pair: -pair[0].chance)
    paying = step.prices.best_count([node.chance for node, _ in rest]) if step.prices else len(rest)
    for node, own in rest[: min(paying, step.shared_drafts)]:
        own.append(node)
    return kept
