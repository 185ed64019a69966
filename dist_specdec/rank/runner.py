"""One step on one rank: the host's work before and after the round that the device runs."""

import time
from dataclasses import dataclass, field

import torch

from dist_specdec.cache.kv import KvCache
from dist_specdec.cache.layout import Layout
from dist_specdec.cache.pool import RankPool
from dist_specdec.cache.slots import SlotState
from dist_specdec.cache.taps import overflows_ring
from dist_specdec.config.plan import Plan
from dist_specdec.kernels.interface import CLOCK_PERIOD
from dist_specdec.kernels.transfer import download
from dist_specdec.layers.sampler import Sampler, SamplerFactory
from dist_specdec.protocol import NO_DRAFT, Outcome, Step, StepResult
from dist_specdec.rank.encoding import Encoding
from dist_specdec.rank.recording import RecordedRounds
from dist_specdec.rank.round import Report, Round, RoundTables, read_report
from dist_specdec.rank.tables import uploaded
from dist_specdec.rank.verifier import target_tables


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
    encodings: list[Encoding] = field(default_factory=list)  # for encoder-decoder models
    caches: list[KvCache] = field(default_factory=list)

    def step(self, step: Step, pad_to: int = 0) -> StepResult:
        """A round for the whole batch, with any prefill chunks.

        `pad_to` lets a warm-up record the round for more sequences than it has.
        """
        self.state.update(step)
        self.pool.assign(step.pages)
        if self.round.taps:
            self.round.taps.forget(step.retired)
        result = StepResult([], encode_s=self._encode(step))
        if not step.work:
            return result
        began = time.perf_counter()
        self.round.waited[0] = 0

        recorded = self.recorded if self._may_replay(step) else None
        padding = recorded.padding(pad_to or len(step.work)) if recorded else None
        layout = Layout(step, self.state, padding)
        drafter_tables = self.round.drafter.prepare(layout) if self.round.drafter else None
        result.draft_s = time.perf_counter() - began
        tables = self._tables(layout, drafter_tables)  # which lets go of the taps just read

        if recorded:
            words, result.recording_s = recorded(tables, len(step.work))
        else:
            words = self.round(uploaded(tables, self.device))
        report = read_report(download(words), len(tables.tree.tokens))

        result.outcomes = self._outcomes(layout, report)
        self._divide_time(result, report, time.perf_counter() - began)
        return result

    def _may_replay(self, step: Step) -> bool:
        """Whether a step is a round of decoding that can be recorded whole. All ranks agree."""
        if not (self.recorded and step.verifies):
            return False
        if any(w.end - w.start > 1 or not w.samples or w.masks for w in step.work):
            return False
        if self.plan.draft and self.plan.draft.taps and any(map(overflows_ring, step.work)):
            return False
        return self.recorded.suits(step.work)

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
        return RoundTables(
            tree=layout.tree(),
            drafter=drafter_tables,
            target=target_tables(layout) if layout.verifies else None,
            taps=taps.prepare(layout) if taps and has_taps else None,
            chain=layout.chain,
            nodes_each=layout.nodes_each,
            has_taps=has_taps,
        )

    def _outcomes(self, layout: Layout, report: Report) -> list[Outcome]:
        """Deal out the report by sequence, with log-probabilities for those that want them."""
        outcomes = []
        counts: dict[int, int] = {}  # of top tokens, by node
        for slot, nodes in layout.nodes.items():
            drafts = report.tokens[nodes.start + 1 : nodes.stop]
            tokens = report.chosen[nodes.start : nodes.stop]
            outcomes.append(Outcome([draft for draft in drafts if draft != NO_DRAFT], tokens))
            if tokens and (count := layout.sequences[slot].sampling.logprobs) is not None:
                counts |= dict.fromkeys(nodes, count)
        if counts and self.round.verifier:
            logprobs = self.round.verifier.logprobs(report.chosen, counts)
            for outcome, nodes in zip(outcomes, layout.nodes.values(), strict=True):
                outcome.logprobs = [logprobs[node] for node in nodes if node in counts] or None
        return outcomes

    def _divide_time(self, result: StepResult, report: Report, seconds: float) -> None:
        """Add the device's drafting to the host's. The rest of the step counts as verifying."""
        result.draft_s += (report.drafted[0] - report.began[0]) % CLOCK_PERIOD / 1e6
        result.verify_s = max(0.0, seconds - result.draft_s)
        result.draft_collectives_s = report.drafted[1] / 1e6
        result.verify_collectives_s = max(0.0, self.round.waited.item() - report.drafted[1] / 1e6)
