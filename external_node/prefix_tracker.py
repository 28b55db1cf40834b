"""What the engine's prefix cache is likely to hold, for the masters to route by. No engine tells."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence


class PrefixTracker:
    """The pages that were used last, as many as its pool has."""

    def __init__(self, capacity_pages: int) -> None:
        self._capacity_pages = capacity_pages
        self._hashes: OrderedDict[str, None] = OrderedDict()
        self._changes: dict[str, bool] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._hashes)

    def __len__(self) -> int:
        return len(self._hashes)

    def note(self, page_hashes: Sequence[str]) -> None:
        for page_hash in reversed(page_hashes):  # so that a log's end is forgotten before its beginning
            if page_hash not in self._hashes:
                self._hashes[page_hash], self._changes[page_hash] = None, True
            self._hashes.move_to_end(page_hash)
        while len(self._hashes) > self._capacity_pages:
            self._changes[self._hashes.popitem(last=False)[0]] = False

    def take_changes(self) -> dict[str, bool]:
        changes, self._changes = self._changes, {}
        return changes
