"""Block tables: which pages hold one sequence's rows, and finding them in the prefix cache."""

import hashlib
from array import array
from collections.abc import Hashable, Sequence

from dist_specdec.config.caches import PAGE, CacheGroup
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

    Row r lies in entry r // PAGE. The ranks keep a copy, which `NewPages` messages update. Without
    `keys`, the table neither reads the prefix cache nor adds to it.

    An entry's place in its block follows from its number, so the table keeps only blocks. It goes
    on in a block until that is full, and nobody else writes there meanwhile.
    """

    def __init__(
        self, index: int, group: CacheGroup, pool: PagePool, keys: PageKeys | None
    ) -> None:
        self.index = index  # of the group, in `Plan.cache_groups`
        self.group = group
        self.pool = pool
        self._keys = keys
        self.blocks: list[int] = []  # by entry
        self.first = 0  # entries before this one have left the sliding window, and are not held
        self._published = 0  # entries that have been offered to the prefix cache
        self._announced = 0  # entries that the ranks have
        self._fork = -1  # the entry after a cached prefix, if the rest of its block is taken

    def hits(self, limit: int) -> list[bool]:
        """Whether the sequence could start after 0, 1, ... `limit` pages, on cached ones alone."""
        usable = [True]
        last_miss = -1
        for index in range(limit):
            if not self._keys or self.pool.find(self._key(index)) is None:
                if index >= self.group.first_needed(limit * PAGE):  # every later start needs it
                    return usable + [False] * (limit - index)
                last_miss = index
            usable.append(last_miss < self.group.first_needed((index + 1) * PAGE))
        return usable

    def adopt(self, count: int) -> None:
        """Start after `count` cached pages, for which `hits` was true."""
        self.first = self._announced = self.group.first_needed(count * PAGE)
        cached = [self.pool.find(self._key(index)) for index in range(self.first, count)]
        blocks = [block for block in cached if block is not None]
        assert len(blocks) == len(cached)
        if blocks and not self.pool.unused_from(blocks[-1], count % self.group.pages_per_block):
            self._fork = count
        self.blocks = [-1] * self.first + [self.pool.hold(block) for block in blocks]
        self._published = count

    def lacks(self, rows: int) -> int:
        """The number of blocks that must be added for `rows` rows."""
        entries = range(len(self.blocks), self._covering(rows))
        if not entries:
            return 0
        later = self.group.blocks_for(entries.stop) - self.group.blocks_for(entries.start + 1)
        return self._opens_block(entries.start) + later

    def lacks_in_steps(self, rows: int) -> int:
        """The same, if it grows step by step, so that its window gives blocks back meanwhile."""
        lacking = self.lacks(rows)
        if self.group.window is None or not lacking:
            return lacking
        held = len(set(self.blocks[self.first :]))
        return min(lacking, max(0, self.group.blocks_held(rows) - held))

    def grow(self, rows: int, slot: int) -> list[NewPages]:
        """Make room for `rows` rows, and return what the ranks have yet to hear."""
        pool, blocks = self.pool, self.blocks
        for entry in range(len(blocks), self._covering(rows)):
            blocks.append(pool.allocate() if self._opens_block(entry) else pool.hold(blocks[-1]))
        fresh = range(self._announced, len(blocks))
        if not fresh:
            return []
        self._announced = fresh.stop
        per_block = self.group.pages_per_block
        pages = [blocks[entry] * per_block + entry % per_block for entry in fresh]
        return [NewPages(self.index, slot, fresh.start, pages)]

    def commit(self, length: int) -> None:
        """Keep the rows below `length`: publish full pages, and free those that are not needed.

        Only final rows are published or move the window, so a rejection evicts nothing.
        """
        final = max(0, length - self.group.rewrites)
        if self._keys:
            for index in range(self._published, final // PAGE):
                place = index % self.group.pages_per_block
                self.pool.publish(self.blocks[index], place, self._key(index))
                self._published = index + 1
        # Pages with nothing but rejected drafts. The ranks hear of whatever takes their entries.
        while len(self.blocks) > self.group.covering(length):
            self.pool.release(self.blocks.pop())
        self._announced = min(self._announced, len(self.blocks))
        # Pages that have left the sliding window.
        for index in range(self.first, self.group.first_needed(final)):
            self.pool.release(self.blocks[index])
            self.first = index + 1

    def release(self) -> None:
        """Give every page back to the pool."""
        for block in reversed(self.blocks[self.first :]):  # the tail is the first to be evicted
            self.pool.release(block)
        self.blocks = []
        self.first = 0

    def _covering(self, rows: int) -> int:
        """The entries that the table needs when its sequence has `rows` rows."""
        return self.group.covering(rows)

    def _opens_block(self, entry: int) -> bool:
        """Whether a new last entry takes a new block, and not the next page of the one before."""
        return entry % self.group.pages_per_block == 0 or entry in (self._fork, self.first)

    def _key(self, index: int) -> Hashable:
        assert self._keys
        return self.index, self._keys.key(index, self.group.tokens_ahead)


def longest_hit(tables: Sequence[BlockTable], limit: int) -> int:
    """The most pages, up to `limit`, that all of these tables can take from the cache."""
    usable = [table.hits(limit) for table in tables]
    return next(count for count in range(limit, -1, -1) if all(hits[count] for hits in usable))
