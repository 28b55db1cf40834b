"""Finds the pages of a prefix that has been computed before.

It is a hash table over a chain of hashes: a page's key is the hash of all the tokens up to its end. A page is never
written once it is full, and any number of sequences may share it. One that nobody holds stays until its room is needed,
and the least recently used goes first. A sequence releases its last page first, so a prefix outlasts its continuations.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator


class PrefixCacheIndex:
    def __init__(self) -> None:
        self._pages: dict[str, int] = {}
        self._hashes: dict[int, str] = {}
        self._changes: dict[str, bool] = {}
        self.unused: OrderedDict[int, None] = OrderedDict()
        self.on_remove: Callable[[str], None] = lambda page_hash: None  # is called before that page is reused

    def __iter__(self) -> Iterator[str]:
        return iter(self._pages)

    def __contains__(self, page_hash: object) -> bool:
        return page_hash in self._pages

    def knows(self, page: int) -> bool:
        return page in self._hashes

    def find(self, hashes: Iterable[str]) -> list[int]:
        """Returns the pages of the leading hashes, up to the first that is not cached."""
        pages = []
        for page_hash in hashes:
            if (page := self._pages.get(page_hash)) is None:
                break
            pages.append(page)
        return pages

    def add(self, page_hash: str, page: int) -> int | None:
        """If another page has the same hash, keeps whichever is in use. Returns a page that this has left free."""
        twin = self._pages.get(page_hash)
        if twin is None:
            self._changes[page_hash] = True
        elif twin in self.unused:
            del self.unused[twin], self._hashes[twin]
            self.on_remove(page_hash)
        else:
            return None
        self._pages[page_hash], self._hashes[page] = page, page_hash
        return twin

    def evict(self) -> int:
        page, _ = self.unused.popitem(last=False)
        page_hash = self._hashes.pop(page)
        del self._pages[page_hash]
        self._changes[page_hash] = False
        self.on_remove(page_hash)
        return page

    def take_changes(self) -> dict[str, bool]:
        """Returns each hash that has been added or evicted since the last call, and whether it is cached now."""
        changes, self._changes = self._changes, {}
        return changes
