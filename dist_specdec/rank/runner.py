"""One step on one rank: the host's work before and after the round that the device runs."""

import time
from dataclasses import dataclass, field

import torch

from dist_specdec import halves
from dist_specdec.cache.kv import KvCache
from dist_specdec.cache.layout import Layout
from dist_specdec.cache.pool import RankPool
from dist_specdec.cache.slots import SlotState
from dist_specdec.cache.taps import overflows_ring
from dist_specdec.config.plan import Plan
from dist_specdec.kernels.interface import CLOCK_PERIOD
from dist_specdec.kernels.transfer import download
from dist_specdec.layers.attention_group import AttentionGroup
from dist_specdec.layers.sampler import Sampler, SamplerFactory
from dist_specdec.protocol import Step, StepResult
from dist_specdec.rank import outcomes
from dist_specdec.rank.capacity import set_capacities
from dist_specdec.rank.encoding import Encoding
from dist_specdec.rank.recording import RecordedRounds
from dist_specdec.rank.round import Report, Round, RoundTables, read_report
from dist_specdec.rank.selection import selection_tables
from dist_specdec.rank.tables import uploaded
from dist_specdec.rank.verifier import blank_target_tables, target_tables


@dataclass
class Runner:
    """Runs steps for one plan on one rank. A `Loader` fills in the fields after `draft_sampler`.

    Every rank gets the same `Step`, turns it into tables, uploads them and runs its `Round`.
    Reading that round's report is the one time that the host waits for the device.
    """

    plan: Plan
    device: torch.device
    target_sampler: SamplerFactory = Sampler
    draft_sampler: SamplerFactory = Sampler
    state: SlotState = field(init=False)
    pool: RankPool = field(init=False)
    round: Round = field(init=False)
    recorded: RecordedRounds | None = None  # None if no round can be recorded whole
    attention_group: AttentionGroup | None = None  # set on the target's ranks, if there are several
    encodings: list[Encoding] = field(default_factory=list)  # for encoder-decoder models
    caches: list[KvCache] = field(default_factory=list)

    def step(self, step: Step, pad_to: int = 0) -> StepResult:
        """A round for the whole batch, with any prefill chunks.

        `pad_to` lets a warm-up record the round for more sequences than it has.
        """
        self.state.update(step)
        if self.attention_group:
            self.attention_group.admit(step.admissions)
            self.pool.assign(step.pages, self.attention_group.foreign_slots)
        else:
            self.pool.assign(step.pages)
        if self.round.taps:
            self.round.taps.forget(step.retired)
        encode_s = self._encode(step)
        if not step.work:
            result = StepResult([])
        elif step.verifies and step.searches and (step.prices or not self._only_decodes(step)):
            # The size of the target's pass, or the place of its rows, depends on the drafts.
            proposal = self._run(halves.first_half(step))
            result = halves.joined(proposal, self._run(halves.second_half(step, proposal)))
        else:
            result = self._run(step, pad_to)
        result.encode_s = encode_s
        return result

    def _run(self, step: Step, pad_to: int = 0) -> StepResult:
        """Make a round's tables, run it, and read its report."""
        result = StepResult([])
        began = time.perf_counter()
        self.round.waited[0] = 0

        recorded = self.recorded if self._may_replay(step) else None
        padding = recorded.padding(pad_to or len(step.work)) if recorded else None
        layout = Layout(step, self.state, padding)
        drafter_tables = self.round.drafter.prepare(layout) if self.round.drafter else None
        result.draft_s = time.perf_counter() - began
        tables = self._tables(layout, drafter_tables)  # which lets go of the taps just read
        if self.plan.options.attention_dp > 1:
            self._set_capacities(tables, is_recorded=recorded is not None)

        if recorded:
            words, result.recording_s = recorded(tables, len(step.work))
        else:
            words = self.round(uploaded(tables, self.device))
        report = read_report(download(words), tables)

        if step.verifies:
            result.outcomes = outcomes.verified(layout, report, self.round.verifier)
        else:
            result.outcomes = outcomes.proposed(layout, report)
        seconds = time.perf_counter() - began
        self._divide_time(result, report, seconds)
        if not step.verifies:
            result.halving_s = max(0.0, seconds - _drafting_seconds(report))
        return result

    def _may_replay(self, step: Step) -> bool:
        """Whether a step is a round of decoding that can be recorded whole. All ranks agree."""
        if not (self.recorded and step.verifies and self._only_decodes(step)):
            return False
        return not any(work.masks for work in step.work) and self.recorded.suits(step)

    def _only_decodes(self, step: Step) -> bool:
        """Whether no sequence reads a prompt, or has a prompt's taps still waiting."""
        if self.plan.draft and self.plan.draft.taps and any(map(overflows_ring, step.work)):
            return False
        return all(work.samples and work.end - work.start == 1 for work in step.work)

    def _encode(self, step: Step) -> float:
        """Run the encoders on new sources, and return the seconds that it took."""
        began = time.perf_counter()
        if not sum(encoding(step, self.state.sequences) for encoding in self.encodings):
            return 0.0
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter() - began

    def _tables(self, layout: Layout, drafter_tables: object) -> RoundTables:
        draft, taps = self.plan.draft, self.round.taps
        is_read = layout.verifies and any(work.drafting for work in layout.work)
        has_taps = bool(draft and draft.taps and is_read)
        selection = target = None
        if layout.verifies and layout.searches:
            selection = selection_tables(layout)
            target = blank_target_tables(layout, selection.nodes)
        elif layout.verifies:
            target = target_tables(layout)
        sampling = sum(work.samples for work in layout.work)
        return RoundTables(
            tree=layout.tree(),
            drafter=drafter_tables,
            selection=selection,
            target=target,
            taps=taps.prepare(layout) if taps and has_taps else None,
            chain=layout.chain,
            width=layout.width,
            nodes_each=layout.nodes_each,
            trees=sampling + layout.spare(sampling, 1) if layout.branches else 0,
            has_taps=has_taps,
        )

    def _set_capacities(self, tables: RoundTables, is_recorded: bool) -> None:
        """Say how many rows of each pass an attention group computes, where the host knows."""
        options = self.plan.options
        target = None if tables.selection else tables.target  # the device has yet to pick its rows
        drafter = tables.drafter if self.plan.attention_groups(draft=True) > 1 else None
        replays_passes = options.graphs and not is_recorded
        sequences = self.state.sequences
        set_capacities(
            (target, drafter), sequences, options.attention_dp, self.device, replays_passes
        )

    def _divide_time(self, result: StepResult, report: Report, seconds: float) -> None:
        """Add the device's drafting to the host's. The rest of the step counts as verifying."""
        result.draft_s += _drafting_seconds(report)
        result.verify_s = max(0.0, seconds - result.draft_s)
        result.draft_collectives_s = report.drafted[1] / 1e6
        result.verify_collectives_s = max(0.0, self.round.waited.item() - report.drafted[1] / 1e6)


def _drafting_seconds(report: Report) -> float:
    """The time that the device spent drafting."""
    return (report.drafted[0] - report.began[0]) % CLOCK_PERIOD / 1e6
