"""One cache group's pages: who holds them, and which ones are worth keeping."""

from collections import OrderedDict
from collections.abc import Hashable


class PagePool:
    """A page that nobody holds is free. If it has a key it stays findable until it is needed."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.holders = [0] * size
        self._blank = list(reversed(range(size)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # keyed and free, oldest first
        self._page_of: dict[Hashable, int] = {}
        self._key_of: dict[int, Hashable] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def allocate(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._key_of.pop(page)]
        self.holders[page] = 1
        return page

    def find(self, key: Hashable) -> int | None:
        return self._page_of.get(key)

    def share(self, key: Hashable) -> int:
        page = self._page_of[key]
        self._idle.pop(page, None)
        self.holders[page] += 1
        return page

    def publish(self, page: int, key: Hashable) -> None:
        """Offer a full page, which must never be written again. A copy in use keeps the key."""
        copy = self._page_of.get(key, -1)
        if copy in self._idle:  # it would be evicted before this one
            del self._idle[copy], self._key_of[copy], self._page_of[key]
            self._blank.append(copy)
        if self._page_of.setdefault(key, page) == page:
            self._key_of[page] = key

    def release(self, page: int) -> None:
        self.holders[page] -= 1
        if self.holders[page] == 0:
            if page in self._key_of:
                self._idle[page] = None
            else:
                self._blank.append(page)
