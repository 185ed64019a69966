"""Block tables: which pages hold one sequence's rows, and finding them in the prefix cache."""

import hashlib
from array import array
from collections.abc import Hashable, Sequence

from dist_specdec.config.caches import PAGE, CacheGroup, pages_for
from dist_specdec.driver.page_pool import PagePool
from dist_specdec.protocol import NewPages


class PageKeys:
    """The prefix cache's keys for one sequence's pages, which all of its `BlockTable`s use.

    A key names every token that the page's rows depend on. `tokens` may grow.
    """

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._digests = [b""]  # entry n is a hash of the first n pages' tokens

    def key(self, index: int, tokens_ahead: int) -> Hashable:
        """The key of page `index`, whose rows also read `tokens_ahead` tokens past its end."""
        while len(self._digests) <= index + 1:
            start = (len(self._digests) - 1) * PAGE
            content = array("i", self._tokens[start : start + PAGE]).tobytes()
            self._digests.append(hashlib.sha256(self._digests[-1] + content).digest())
        end = (index + 1) * PAGE
        return self._digests[index + 1], *self._tokens[end : end + tokens_ahead]


class BlockTable:
    """One sequence's pages in one cache group. A `RunningSequence` has one for each group.

    Row r lies in `pages[r // PAGE]`. The ranks keep a copy, which `NewPages` messages update.
    Without `keys`, the table neither reads the prefix cache nor adds to it.
    """

    def __init__(
        self, index: int, group: CacheGroup, pool: PagePool, keys: PageKeys | None
    ) -> None:
        self.index = index  # of the group, in `Plan.cache_groups`
        self.group = group
        self.pool = pool
        self._keys = keys
        self.pages: list[int] = []
        self.first = 0  # entries before this one have left the sliding window, and are not held
        self._published = 0  # entries that have been offered to the prefix cache
        self._announced = 0  # entries that the ranks have

    def hits(self, limit: int) -> list[bool]:
        """Whether the sequence could start after 0, 1, ... `limit` pages, on cached ones alone."""
        usable = [True]
        last_miss = -1
        for index in range(limit):
            if not self._keys or self.pool.find(self._key(index)) is None:
                last_miss = index
            usable.append(last_miss < self.group.first_needed((index + 1) * PAGE))
        return usable

    def adopt(self, count: int) -> None:
        """Start after `count` cached pages, for which `hits` was true."""
        self.first = self._announced = self.group.first_needed(count * PAGE)
        self.pages = [-1] * self.first
        self.pages += [self.pool.share(self._key(index)) for index in range(self.first, count)]
        self._published = count

    def could_reach(self, rows: int) -> bool:
        """Whether the pool has enough free pages for the table to grow to `rows`, step by step."""
        needed = min(self.group.held(rows), pages_for(rows) - self.first)
        return self.pool.free + len(self.pages) - self.first >= needed

    def lacks(self, rows: int) -> int:
        """The number of pages that must be added for `rows` rows."""
        return max(0, self.group.covering(rows) - len(self.pages))

    def grow(self, rows: int, slot: int) -> list[NewPages]:
        """Make room for `rows` rows, and return what the ranks have yet to hear."""
        self.pages += [self.pool.allocate() for _ in range(self.lacks(rows))]
        first = self._announced
        self._announced = len(self.pages)
        fresh = self.pages[first:]
        return [NewPages(self.index, slot, first, fresh)] if fresh else []

    def commit(self, length: int) -> None:
        """Keep the rows below `length`: publish full pages, and free those that are not needed.

        Only final rows are published or move the window, so a rejection evicts nothing.
        """
        final = max(0, length - self.group.rewrites)
        if self._keys:
            for index in range(self._published, final // PAGE):
                self.pool.publish(self.pages[index], self._key(index))
                self._published = index + 1
        # Pages with nothing but rejected drafts. The ranks hear of whatever takes their entries.
        while len(self.pages) > self.group.covering(length):
            self.pool.release(self.pages.pop())
        self._announced = min(self._announced, len(self.pages))
        # Pages that have left the sliding window.
        for index in range(self.first, self.group.first_needed(final)):
            self.pool.release(self.pages[index])
            self.first = index + 1

    def release(self) -> None:
        """Give every page back to the pool."""
        for page in reversed(self.pages[self.first :]):  # the tail is the first to be evicted
            self.pool.release(page)
        self.pages = []
        self.first = 0

    def _key(self, index: int) -> Hashable:
        assert self._keys
        return self._keys.key(index, self.group.tokens_ahead)


def longest_hit(tables: Sequence[BlockTable], limit: int) -> int:
    """The most pages, up to `limit`, that all of these tables can take from the cache."""
    usable = [table.hits(limit) for table in tables]
    return next(count for count in range(limit, -1, -1) if all(hits[count] for hits in usable))
