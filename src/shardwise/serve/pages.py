"""Which pages of a cache are in use, and which still hold a prefix that a later prompt may share."""

from collections import OrderedDict


class PagePool:
    """The pages of the layers that have one window. Page 0 takes what padding writes.

    A full page is known by a hash of all tokens up to its end. It stays known while it is free, until it is reused.
    """

    def __init__(self, size: int) -> None:
        self.size = size - 1
        self.free = OrderedDict.fromkeys(range(1, size))  # the first is reused first
        self.known: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}
        self._users = [0] * size

    def take(self) -> int:
        page, _ = self.free.popitem(last=False)
        if (digest := self._hashes.pop(page, None)) is not None:
            del self.known[digest]
        self._users[page] = 1
        return page

    def share(self, digest: bytes) -> int:
        page = self.known[digest]
        self.free.pop(page, None)
        self._users[page] += 1
        return page

    def note(self, page: int, digest: bytes) -> None:
        if digest not in self.known and page not in self._hashes:
            self.known[digest], self._hashes[page] = page, digest

    def release(self, page: int) -> None:
        self._users[page] -= 1
        if not self._users[page]:
            self.free[page] = None
            if page not in self._hashes:
                self.free.move_to_end(page, last=False)
