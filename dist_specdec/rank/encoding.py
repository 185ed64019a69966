"""Running each model's encoder once a sequence, in the step that first needs it."""

from collections.abc import Iterator

from dist_specdec.cache.kv import KvCache
from dist_specdec.cache.slots import Sequences
from dist_specdec.config.plan import Plan
from dist_specdec.config.shapes import ModelShape
from dist_specdec.layers.shard import Shard
from dist_specdec.models.encoder_decoder.model import Encoder
from dist_specdec.protocol import Step


class Encoding:
    """The encoder of a target or a draft model, with the rule for when it runs."""

    def __init__(
        self, plan: Plan, shard: Shard, shape: ModelShape, cache: KvCache, draft: bool
    ) -> None:
        self._encoder = Encoder(shard, shape, cache, plan.target.shape.vocab)
        self._draft = draft
        self._most_rows = plan.options.max_batch_tokens

    def __call__(self, step: Step, sequences: Sequences) -> int:
        """Encode the sources whose first row this model is about to write, and count them."""
        if self._draft:
            slots = [work.slot for work in step.work if work.draft_start == 0 < work.draft_end]
        else:
            slots = [work.slot for work in step.work if work.start == 0 and step.verifies]
        for sources in self._passes(slots, sequences):
            self._encoder.encode(sources)
        return len(slots)

    def _passes(self, slots: list[int], sequences: Sequences) -> Iterator[dict[int, list[int]]]:
        """The sources, by slot, in groups that fit a pass. One that is longer goes alone."""
        sources: dict[int, list[int]] = {}
        for slot in slots:
            if source := list(sequences[slot].source):  # a warm-up has none
                if sources and sum(map(len, sources.values())) + len(source) > self._most_rows:
                    yield sources
                    sources = {}
                sources[slot] = source
        if sources:
            yield sources
