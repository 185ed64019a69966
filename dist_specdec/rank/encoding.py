"""Running each model's encoder once a sequence, in the step that first needs it."""

from collections.abc import Iterator
from dataclasses import dataclass

from dist_specdec.drafters.common.chain import Sequences
from dist_specdec.models.encoder_decoder.model import Encoder
from dist_specdec.protocol import Step


@dataclass(frozen=True)
class Encoding:
    encoder: Encoder
    draft: bool
    most_rows: int  # of a pass, unless one source is longer: a source cannot be cut

    def __call__(self, step: Step, sequences: Sequences) -> None:
        """A model needs the source when it is about to write a sequence's first row."""
        if self.draft:
            slots = [each.slot for each in step.work if each.draft_start == 0 < each.draft_end]
        else:
            slots = [each.slot for each in step.work if each.start == 0 and step.verifies]
        for sources in self._passes(slots, sequences):
            self.encoder.encode(sources)

    def _passes(self, slots: list[int], sequences: Sequences) -> Iterator[dict[int, list[int]]]:
        sources: dict[int, list[int]] = {}
        for slot in slots:
            if source := list(sequences[slot].source):  # a warm-up has none
                if sources and sum(map(len, sources.values())) + len(source) > self.most_rows:
                    yield sources
                    sources = {}
                sources[slot] = source
        if sources:
            yield sources
