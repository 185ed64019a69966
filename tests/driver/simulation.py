"""The real scheduler over simulated ranks, on a simulated clock.

A KV row holds a hash of the tokens that it depends on. Every pass checks the rows that it reads,
so a page that is stale, wrongly shared or evicted too early trips an assertion where it is used.
As in real memory, a group that writes in a block destroys what another left there.
"""

import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

from tokenizers import Tokenizer, models

from dist_specdec.config.caches import PAGE
from dist_specdec.config.options import Options
from dist_specdec.config.plan import Checkpoint, Draft, SuffixMatching
from dist_specdec.config.request import make_request
from dist_specdec.config.shapes import AttentionShape, ModelShape, Rope
from dist_specdec.driver.generation import Generation
from dist_specdec.driver.scheduler import Scheduler
from dist_specdec.planning.memory import with_kv_memory
from dist_specdec.planning.planner import lay_out
from dist_specdec.protocol import ROOT, Outcome, StepResult
from dist_specdec.results import Logprob
from dist_specdec.text.stream import TextStream
from tests.driver.simulated_search import VOCAB, Beam, next_token, search

EOS = 0
_TAPPED = {"taps": (0,), "lookahead": 1}
KINDS = {
    "model": {"keeps_drafts": True},
    "eagle3": _TAPPED,
    "assistant": _TAPPED,  # with no cache of its own
    "pard": {"flat_cost": True},
    "dflash": _TAPPED | {"flat_cost": True, "block": 8, "longest_chain": 7},
    "mtp": _TAPPED  # a module per depth
    | {"flat_cost": True, "rewrites": 3, "longest_chain": 4, "gives_choices": False},
}
TOKENIZER = Tokenizer(models.WordLevel({str(token): token for token in range(VOCAB)}, "0"))


def simulated_plan(
    drafter=None, windows=(None,), draft_windows=(None,), draft_limit=4096, blocks=4096, **options
):
    """`drafter` is a key of `KINDS`, or None. There is a layer for each window.

    The largest pool has `blocks` blocks, or as many as a full batch can use.
    """

    def checkpoint(spans, positions):
        layers = tuple(AttentionShape(2, 1, 1, Rope(()), 1.0, window) for window in spans)
        shape = ModelShape("simulated", VOCAB, 1, 1, layers, 0.0, "silu", positions, True)
        return Checkpoint(shape, {}, {}, frozenset({EOS}))

    draft = None
    if drafter:
        draft_windows = draft_windows * (drafter != "assistant")
        draft = Draft(drafter, checkpoint(draft_windows, draft_limit), None, **KINDS[drafter])
    min_match = options.pop("min_match", 0)
    suffix = SuffixMatching(min_match, 0) if min_match else None
    settings = Options(target="simulated", dtype="float32", **options)
    plan = lay_out(settings, checkpoint(windows, 1 << 20), draft, "")
    memory = max((blocks + p.spare_blocks) * max(p.block_bytes.values()) for p in plan.kv_pools)
    return replace(with_kv_memory(plan, memory), suffix=suffix)


def _extend(hashes, tokens):
    """`hashes[n]` stands for the first n tokens."""
    for token in tokens:
        hashes.append(hash((hashes[-1], token)))
    return hashes


def plain_output(prompt, seed, max_tokens, ignore_eos=False):
    """What the simulated target says, a token at a time and with no cache."""
    hashes, output = _extend([0], prompt), []
    while len(output) < max_tokens and (ignore_eos or output[-1:] != [EOS]):
        output.append(next_token(hashes[-1], seed))
        _extend(hashes, output[-1:])
    return output


def _score(hashes, position):
    """Stands for the log-probability of the token at `position`, by a hash of all up to it."""
    return Logprob(position, hashes[position + 1], {})


def plain_scores(prompt):
    """The simulated target's `prompt_logprobs`."""
    hashes = _extend([0], prompt)
    return [None, *(_score(hashes, position) for position in range(1, len(prompt)))]


@dataclass
class Costs:
    """Simulated seconds: a pass has a fixed part and a part per row."""

    verify: float = 10e-3
    verify_row: float = 0.2e-3
    draft: float = 1e-3
    draft_row: float = 0.02e-3
    halving: float = 0  # of a round that stops by itself
    free_rows: int = 0  # that the target verifies in the time that reading its weights takes


class Noise:
    """A busy host: all passes jitter, some stall, and the first at each size pays to set it up."""

    def __init__(self, seed, jitter=0.1, stall_odds=0.05, stall=10, setting_up=5):
        self._rng = random.Random(seed)
        self._jitter = jitter  # the most that it adds, as a share of the pass
        self._stall_odds = stall_odds
        self._stall = stall  # these two multiply a pass's time
        self._setting_up = setting_up
        self._sizes_seen = set()

    def factor(self, size):
        """How many times its true cost a pass of this size takes, this time."""
        factor = 1 + self._jitter * self._rng.random()
        if self._rng.random() < self._stall_odds:
            factor *= self._stall
        if size not in self._sizes_seen:
            self._sizes_seen.add(size)
            factor *= self._setting_up
        return factor


@dataclass
class _Slot:
    """What the ranks know of one sequence."""

    seed: int
    attention_group: int
    hashes: list = field(default_factory=lambda: [0])
    tables: dict = field(default_factory=lambda: defaultdict(dict))
    taps: dict = field(default_factory=dict)  # by position, until the drafter reads them
    first_drafted: int | None = None  # the drafter's rows before this came from the prefix cache


class SimulatedRanks:
    """Ranks that run a `Step` on hashes in place of tensors.

    `accuracy`, the chance that a draft is right, and `costs` may change between steps.
    """

    def __init__(self, plan, accuracy=0.7, costs=None):
        self.plan = plan
        self.accuracy = accuracy
        self.costs = costs or Costs()
        self.most_taps = 0  # that ever waited for the drafter, in one slot
        self.wipe()

    def wipe(self):
        self._slots = {}
        self._blocks = {}  # by pool, copy and block: the group that last wrote there, and its pages

    def step(self, step):
        assert step.work, "an empty step"
        assert sum(w.end - w.start for w in step.work) <= self.plan.options.max_batch_tokens
        assert len({w.slot for w in step.work}) == len(step.work) <= self.plan.options.max_batch
        for admission in step.admissions:
            self._slots[admission.slot] = _Slot(admission.sampling.seed, admission.attention_group)
        for new in step.pages:
            group = self.plan.cache_groups[new.group]
            pages = self.plan.kv_pools[group.pool].blocks * group.pages_per_block
            assert all(0 <= page < pages for page in new.pages)
            self._slots[new.slot].tables[new.group].update(enumerate(new.pages, new.first))
        self._reads = []
        beams = [self._begin(work, self._slots[work.slot]) for work in step.work]
        trees = search(step, beams)
        assert sum(map(len, trees)) <= min(step.drafts, self.plan.most_drafts)
        outcomes = list(map(self._run, beams, trees))
        for read in self._reads:  # after all writes, as batch-mates share a pass
            self._check(*read)
        draft_s, verify_s = self._seconds(beams, trees)
        halving_s = self.costs.halving if step.prices else 0
        return StepResult(outcomes, draft_s + halving_s, verify_s, halving_s=halving_s)

    def _begin(self, work, slot):
        known = len(_extend(slot.hashes, work.new_tokens)) - 1
        assert work.start < work.end <= known
        assert work.samples == (work.end == known) or known == 1  # which may only be read
        assert all(work.start <= row < work.end for row in work.scored), "a row without logits"
        assert work.search or not (work.chain and work.given)
        assert work.end + work.drafts < self.plan.max_seq_len
        return Beam(work, slot.hashes[work.end], slot.seed, self.accuracy)

    def _run(self, beam, nodes):
        """Verify the drafts `nodes`. Every row is written, and then the accepted path's moved."""
        work, slot = beam.work, self._slots[beam.work.slot]
        committed = slot.hashes[: work.end + 1]
        if work.draft_end > work.draft_start or work.chain:
            self._draft(work, slot, committed + [level[0].prefix for level in beam.levels[1:]])
        path = [beam.levels[0][0]]
        for node in nodes:
            if node.text == (*path[-1].text, next_token(path[-1].prefix, slot.seed)):
                path.append(node)
        nodes = path + [node for node in nodes if node not in path]
        hashes = committed + [node.prefix for node in nodes[1:]]
        self._pass(
            slot, False, work.start, hashes[1:] + ["unused"] * (work.drafts + 1 - len(nodes))
        )
        if work.drafting and self.plan.draft.reads_target:
            kept = hashes[: work.end + len(path)] if work.search else hashes
            slot.taps.update(enumerate(kept[work.start + 1 :], work.start))
            self.most_taps = max(self.most_taps, len(slot.taps))
        numbers = {node.text: number for number, node in enumerate(nodes, ROOT)}
        return Outcome(
            drafts=[node.text[-1] for node in nodes[1:]],
            tokens=[next_token(node.prefix, slot.seed) for node in nodes if work.samples],
            parents=[numbers[node.text[:-1]] for node in nodes[1:]],
            drafting=beam.drafting() if work.search else None,
            prompt_logprobs=[_score(slot.hashes, row + 1) for row in work.scored],
        )

    def _draft(self, work, slot, hashes):
        draft = self.plan.draft
        guesses = max(0, len(hashes) - work.end - 2)
        assert work.drafting and work.draft_start < work.draft_end
        assert work.draft_end + guesses <= draft.checkpoint.shape.max_positions
        assert not work.chain or work.draft_end + draft.lookahead == work.end
        rows = hashes[1 + draft.lookahead :][: work.draft_end + guesses]
        assert work.chain <= draft.longest_chain and (draft.rewrites or guesses <= work.scratch)
        if draft.reads_target:
            for position in range(work.draft_start, work.draft_end):
                assert slot.taps.pop(position, None) == hashes[position + 1], "no such tap"
        if draft.reads_target or draft.flat_cost or work.width > 1:
            rows[work.draft_end :] = ["not what catching up would write"] * work.scratch
        elif work.search:
            rows += ["not reached"] * (work.scratch - guesses)
        start = work.draft_start
        if draft.rewrites:
            slot.first_drafted = start if slot.first_drafted is None else slot.first_drafted
            start = max(slot.first_drafted, start - draft.rewrites)
            final = max(start, work.draft_end - draft.rewrites)
            rows = slot.hashes[1 + draft.lookahead + draft.rewrites :][:final]
            rows += ["built from drafts"] * (work.draft_end - final)
        self._pass(slot, True, start, rows)

    def _pass(self, slot, draft, start, rows):
        """Write `rows[start:]`, which attend to the rows before them."""
        for index, group in enumerate(self.plan.cache_groups):
            if group.draft == draft:
                table = slot.tables[index]
                for position in range(start, len(rows)):
                    page = self._page(slot, index, table[position // PAGE])
                    page[position % PAGE] = rows[position]
                first = max(0, start - group.window + 1) if group.window else 0
                self._reads.append((slot, index, table, first, rows))

    def _page(self, slot, index, page):
        """The rows of a page of group `index`, which are lost if another group had its block."""
        group = self.plan.cache_groups[index]
        block = group.pool, slot.attention_group % group.copies, page // group.pages_per_block
        if self._blocks.get(block, [None])[0] != index:
            self._blocks[block] = index, defaultdict(lambda: [None] * PAGE)
        return self._blocks[block][1][page]

    def _check(self, slot, group, table, first, rows):
        found = []
        for entry in range(first // PAGE, (len(rows) - 1) // PAGE + 1):
            found += self._page(slot, group, table.get(entry, -1))
        assert found[first % PAGE :][: len(rows) - first] == rows[first:], "a wrong KV row"

    def _seconds(self, beams, trees):
        """The time of drafting, and of verifying."""
        costs, works = self.costs, [beam.work for beam in beams]
        depths = [len(beam.levels) - 1 for beam in beams]
        rows = sum(work.draft_end - work.draft_start for work in works)
        passes = max(*depths, bool(rows))
        is_flat = self.plan.draft and self.plan.draft.flat_cost
        for work, depth in zip(works, depths, strict=True):
            rows += max(0, depth - 1) * (1 if is_flat else work.width)
        verified = sum(work.end - work.start for work in works) + sum(map(len, trees))
        return (
            (min(passes, 1) if is_flat else passes) * costs.draft + rows * costs.draft_row,
            costs.verify + max(0, verified - costs.free_rows) * costs.verify_row,
        )


@dataclass
class Job:
    """A submitted request, and the deltas that it has delivered."""

    generation: Generation
    deltas: list

    @property
    def result(self):
        return self.deltas[-1].result if self.deltas else None


class Simulation:
    """A scheduler and its simulated ranks.

    `noise` disturbs the timings that the scheduler sees. `clock` keeps the true costs, so that it
    judges the scheduler's choices and not its luck. With `stops` its ranks count as CPUs.
    """

    def __init__(self, plan, accuracy=0.7, costs=None, noise=None, stops=False):
        self.plan = plan
        self.scheduler = Scheduler(plan)
        self.scheduler.stop_within_rounds(stops)
        self.noise = noise
        self.ranks = SimulatedRanks(plan, accuracy, costs)
        self.clock = 0.0

    def submit(self, prompt, **params):
        request = make_request(prompt, {"seed": 0, **params})
        deltas = []
        text = TextStream(TOKENIZER, frozenset(), request.params.stop)
        job = Job(Generation(request, prompt, self.plan, text, deltas.append), deltas)
        self.scheduler.waiting.append(job.generation)
        return job

    def generate(self, prompt, **params):
        job = self.submit(prompt, **params)
        while not job.result:
            self.step()
        return job.result

    def step(self):
        step = self.scheduler.schedule()
        result = self.last_result = self.ranks.step(step)
        self.clock += result.draft_s + result.verify_s
        if self.noise:
            drafting = sum(work.width for work in step.work if work.chain)
            pairs = zip(step.work, result.outcomes, strict=True)
            rows = sum(work.end - work.start + len(outcome.drafts) for work, outcome in pairs)
            result.draft_s *= self.noise.factor(("draft", drafting))
            result.verify_s *= self.noise.factor(("verify", rows))
        self.scheduler.complete(step, result, result.draft_s + result.verify_s)
        return step

    def run(self):
        """Step until idle, and return the steps."""
        steps = []
        while self.scheduler.busy:
            steps.append(self.step())
        return steps

    def crash(self):
        self.ranks.wipe()
        self.scheduler.forget_ranks()

    def audit(self):
        """The pools' books agree with the tables of the running sequences."""
        tables = [table for sequence in self.scheduler.running for table in sequence.tables]
        for sequence in self.scheduler.running:
            for table in sequence.tables:
                length = sequence.cursor.length if table.group.draft else sequence.length
                oldest = max(0, length + 1 - (table.group.window or length + 1))
                assert table.first * PAGE <= oldest, "a wrong KV row: a needed page was let go"
        for pool in self.scheduler.groups.pools:
            held = Counter(b for t in tables if t.pool is pool for b in t.blocks[t.first :])
            assert pool.holders == [held[block] for block in range(pool.size)], "a leaked page"
            assert pool.free == pool.size - len(held), "a leaked page"
