"""A KV pool as the driver sees it: who holds each block, and which ones are worth keeping."""

from collections import OrderedDict
from collections.abc import Hashable


class PagePool:
    """The allocator and prefix cache for the blocks that cache groups share (`config/pools.py`).

    `BlockTable`s draw on it. A block is only a number here, and means the same on every rank. One
    that nobody holds is free. If some of its pages have keys, they stay findable until the block is
    needed. The longest idle block is the first to go, whichever group wrote it or wants it.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.holders = [0] * size  # by block, the table entries that name it
        self._blank = list(reversed(range(size)))  # free, with nothing worth keeping
        self._idle: OrderedDict[int, None] = OrderedDict()  # free but with keys, oldest first
        self._block_of: dict[Hashable, int] = {}
        self._keys_in: dict[int, dict[Hashable, int]] = {}  # by block, each key's place in it

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def allocate(self) -> int:
        """Hold a free block to write to, evicting a cached one only if no other is left."""
        block = self._blank.pop() if self._blank else self._evict()
        self.holders[block] = 1
        return block

    def hold(self, block: int) -> int:
        """Hold a block that is cached or in use once more, and return it."""
        self._idle.pop(block, None)
        self.holders[block] += 1
        return block

    def release(self, block: int) -> None:
        """Undo one hold of a block, which is free once all are undone."""
        self.holders[block] -= 1
        if self.holders[block] == 0:
            if block in self._keys_in:
                self._idle[block] = None
            else:
                self._blank.append(block)

    def find(self, key: Hashable) -> int | None:
        """The block that has the cached page with this key, if any."""
        return self._block_of.get(key)

    def unused_from(self, block: int, place: int) -> bool:
        """Whether nobody holds a cached block, and its pages from `place` on are not cached."""
        return block in self._idle and max(self._keys_in[block].values()) < place

    def publish(self, block: int, place: int, key: Hashable) -> None:
        """Offer the full page at `place` in a block to the prefix cache. It is never written again.

        If another page has the same key, that copy keeps it only while its block is in use.
        """
        copy = self._block_of.get(key, -1)
        if copy in self._idle:  # it would be evicted before this one
            del self._block_of[key], self._keys_in[copy][key]
            if not self._keys_in[copy]:
                del self._keys_in[copy], self._idle[copy]
                self._blank.append(copy)
        if self._block_of.setdefault(key, block) == block:
            self._keys_in.setdefault(block, {})[key] = place

    def evict_all(self) -> None:
        """Drop every cached block that nobody holds."""
        while self._idle:
            self._blank.append(self._evict())

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        for key in self._keys_in.pop(block):
            del self._block_of[key]
        return block
