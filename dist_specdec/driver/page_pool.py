"""One cache group's pages: who holds them, and which ones are worth keeping."""

from collections import OrderedDict
from collections.abc import Hashable


class PagePool:
    """The allocator and prefix cache for one cache group's pages. `BlockTable`s draw on it.

    A page is only a number here, and means the same on every rank. One that nobody holds is free.
    If it has a key it stays findable until it is needed, and the longest idle is the first to go.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.holders = [0] * size  # by page, the tables that hold it
        self._blank = list(reversed(range(size)))  # free, with nothing worth keeping
        self._idle: OrderedDict[int, None] = OrderedDict()  # keyed and free, oldest first
        self._page_of: dict[Hashable, int] = {}
        self._key_of: dict[int, Hashable] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def allocate(self) -> int:
        """Take a free page to write to, evicting a cached one only if no other is left."""
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._key_of.pop(page)]
        self.holders[page] = 1
        return page

    def find(self, key: Hashable) -> int | None:
        """The cached page with this key, if any."""
        return self._page_of.get(key)

    def share(self, key: Hashable) -> int:
        """Become a holder of the cached page with this key."""
        page = self._page_of[key]
        self._idle.pop(page, None)
        self.holders[page] += 1
        return page

    def publish(self, page: int, key: Hashable) -> None:
        """Offer a full page to the prefix cache. It must never be written again.

        If another page has the same key, that copy keeps it only while it is in use.
        """
        copy = self._page_of.get(key, -1)
        if copy in self._idle:  # it would be evicted before this one
            del self._idle[copy], self._key_of[copy], self._page_of[key]
            self._blank.append(copy)
        if self._page_of.setdefault(key, page) == page:
            self._key_of[page] = key

    def release(self, page: int) -> None:
        """Stop holding a page, which is free once its last holder has done so."""
        self.holders[page] -= 1
        if self.holders[page] == 0:
            if page in self._key_of:
                self._idle[page] = None
            else:
                self._blank.append(page)
