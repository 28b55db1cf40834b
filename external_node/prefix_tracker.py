"""Estimates what the engine's prefix cache holds, for the masters to route by. No engine reports that itself."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence


class ExternalPrefixTracker:
    """Keeps the hashes of the most recently used pages, as many as the engine's KV cache has room for."""

    def __init__(self, capacity_pages: int) -> None:
        self._capacity_pages = capacity_pages
        self._hashes: OrderedDict[str, None] = OrderedDict()
        self._changes: dict[str, bool] = {}  # True for a page that was added, False for one that was evicted

    def __iter__(self) -> Iterator[str]:
        return iter(self._hashes)

    def __len__(self) -> int:
        return len(self._hashes)

    def record(self, page_hashes: Sequence[str]) -> None:
        for page_hash in reversed(page_hashes):  # so that a token log's end is evicted before its beginning
            if page_hash not in self._hashes:
                self._hashes[page_hash], self._changes[page_hash] = None, True
            self._hashes.move_to_end(page_hash)
        while len(self._hashes) > self._capacity_pages:
            self._changes[self._hashes.popitem(last=False)[0]] = False

    def take_changes(self) -> dict[str, bool]:
        changes, self._changes = self._changes, {}
        return changes
