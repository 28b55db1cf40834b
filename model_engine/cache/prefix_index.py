"""Finds the pages of a prefix that has been computed before.

It is a radix tree with one full page on each edge. A page's key is the hash of all the tokens up to its end, so
the keys spell out the paths and no links are needed. A page is never written once it is full, and any number of
logs may share it. One that nobody holds stays until its room is needed, and the longest unused goes first. A log
lets go of its last page first, so leaves go before their trunk.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator


class PrefixIndex:
    def __init__(self) -> None:
        self._pages: dict[str, int] = {}
        self._hashes: dict[int, str] = {}
        self._changes: dict[str, bool] = {}
        self.unused: OrderedDict[int, None] = OrderedDict()

    def __iter__(self) -> Iterator[str]:
        return iter(self._pages)

    def knows(self, page: int) -> bool:
        return page in self._hashes

    def find(self, hashes: Iterable[str]) -> list[int]:
        """As far as they go without a gap."""
        pages = []
        for page_hash in hashes:
            if (page := self._pages.get(page_hash)) is None:
                break
            pages.append(page)
        return pages

    def add(self, page_hash: str, page: int) -> int | None:
        """Of two pages with the same contents it keeps one that is in use, and returns the other if that is not."""
        twin = self._pages.get(page_hash)
        if twin is None:
            self._changes[page_hash] = True
        elif twin in self.unused:
            del self.unused[twin], self._hashes[twin]
        else:
            return None
        self._pages[page_hash], self._hashes[page] = page, page_hash
        return twin

    def evict(self) -> int:
        page, _ = self.unused.popitem(last=False)
        page_hash = self._hashes.pop(page)
        del self._pages[page_hash]
        self._changes[page_hash] = False
        return page

    def take_changes(self) -> dict[str, bool]:
        """Each hash that has come or gone since the last call, and whether it is here now."""
        changes, self._changes = self._changes, {}
        return changes
