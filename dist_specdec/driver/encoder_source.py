"""What the driver does differently for an encoder-decoder target, such as a translation model.

There the user's prompt is the *source*. An encoder reads it once, and the decoder starts from a
token or two of its own. With a decoder-only target the source is empty, and needs nothing.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from dist_specdec.config.caches import CacheGroup
from dist_specdec.config.plan import Checkpoint
from dist_specdec.driver.block_table import BlockTable, PageKeys
from dist_specdec.driver.page_pool import PagePool
from dist_specdec.protocol import Work


@dataclass(frozen=True, slots=True)
class EncoderSource:
    """The tokens that a request's encoder reads. `RunningSequence` asks it what they need."""

    tokens: list[int]

    def rows_encoded_in(self, work: Work) -> int:
        """The rows that encoding adds to a step: all of them with the decoder's first row."""
        return len(self.tokens) if work.start == 0 else 0

    def fits(self, model: Checkpoint) -> bool:
        """Whether a model has enough positions to read the source, which cannot be cut."""
        return len(self.tokens) <= model.shape.max_positions

    @staticmethod
    def allows_prefix_cache(groups: Iterable[CacheGroup]) -> bool:
        """Whether sequences may share pages, which they may not if there is an encoder.

        Every row of its decoder depends on the source, which a page's key does not name.
        """
        return not any(group.source for group in groups)

    def block_table(
        self, index: int, group: CacheGroup, pool: PagePool, keys: PageKeys | None
    ) -> BlockTable:
        """A new table in `group`: sized by the source for cross-attention, or else the usual."""
        if group.source:
            return _CrossAttentionTable(index, group, pool, len(self.tokens))
        return BlockTable(index, group, pool, keys)


def split_prompt(prompt: list[int], start: list[int] | None) -> tuple[EncoderSource, list[int]]:
    """A request's source, and a new list of the tokens that its decoder begins with.

    `start` is the decoder's start, which only a target with an encoder has.
    """
    if start:
        return EncoderSource(prompt), list(start)
    return EncoderSource([]), list(prompt)


class _CrossAttentionTable(BlockTable):
    """The pages of an encoded source: a row for each of its tokens, however long the output is."""

    def __init__(self, index: int, group: CacheGroup, pool: PagePool, source_rows: int) -> None:
        super().__init__(index, group, pool, None)
        self._source_rows = source_rows

    def _covering(self, rows: int) -> int:
        return super()._covering(self._source_rows)

    def commit(self, length: int) -> None:
        """Keep every row, since a rejected draft changes nothing of the source."""
