"""What a sequence takes from the prefix cache, and what it gives."""

from typing import NamedTuple

from model_engine.cache.block_table import CacheSpace
from model_engine.sequence import Sequence
from model_engine.snapshots import Snapshots


class Hit(NamedTuple):
    pages: list[int]
    snapshot: int | None = None  # the slot that goes with their end, if the model needs one
    pages_beyond: int = 0  # that are cached too, but lead to no snapshot


class Reuse:
    def __init__(self, space: CacheSpace) -> None:
        self._space = space
        self._page_size = space.page_size
        self._snapshots = Snapshots(space) if space.slotted and space.caching else None

    def hashes(self, sequence: Sequence) -> list[str]:
        return sequence.hashes.of(sequence.token_ids, self._page_size) if self._space.caching else []

    def find(self, sequence: Sequence) -> Hit:
        """What would take it on from where it is."""
        first, begun = divmod(sequence.computed, self._page_size)
        if begun or first >= (usable := self._usable_pages(sequence)):
            return Hit([])
        hashes = self.hashes(sequence)
        pages = self._space.pages.index.find(hashes[page] for page in range(first, usable))
        if self._snapshots is None:
            return Hit(pages)
        count, snapshot = self._snapshots.find(hashes[first : first + len(pages)])
        return Hit(pages[:count], snapshot, len(pages) - count)

    def cached_tokens(self, sequence: Sequence) -> int:
        return sequence.computed + len(self.find(sequence).pages) * self._page_size

    def skip(self, sequence: Sequence, hit: Hit) -> None:
        """Its table has just been given the hit's pages."""
        assert sequence.table is not None
        sequence.computed += len(hit.pages) * self._page_size
        if hit.snapshot is not None:
            sequence.table.restore(hit.snapshot)
        if self._snapshots and hit.pages_beyond:
            self._snapshots.note_fork(sequence, sequence.computed + hit.pages_beyond * self._page_size)

    def catch_up(self, sequence: Sequence) -> None:
        """Skips what others have computed since it got its pages."""
        if sequence.table is not None and not sequence.in_flight and (hit := self.find(sequence)).pages:
            sequence.table.adopt(sequence.computed // self._page_size, hit.pages)
            self.skip(sequence, hit)

    def tokens_at_once(self, sequence: Sequence) -> int:
        """A chunk ends where a snapshot is due, and the next waits until that is taken."""
        stop = self._snapshots.next_stop(sequence) if self._snapshots else sequence.goal
        return min(stop, sequence.goal) - sequence.planned

    def next_page(self, sequence: Sequence) -> str | None:
        """The hash of the page that it computes next, if that will be full."""
        hashes, page = self.hashes(sequence), sequence.computed // self._page_size
        return hashes[page] if page < len(hashes) else None

    def could_skip_next_page(self, sequence: Sequence) -> bool:
        page, begun = divmod(sequence.computed, self._page_size)
        return not begun and page < self._usable_pages(sequence)

    def publish(self, sequence: Sequence, since: int = 0) -> None:
        """Offers the pages that it has filled since that position."""
        first, (end, begun) = since // self._page_size, divmod(sequence.computed, self._page_size)
        if first < end and sequence.table is not None:
            hashes = self.hashes(sequence)
            sequence.table.publish(hashes[first:end], first)
            if self._snapshots and not begun and not sequence.in_flight:
                self._snapshots.take(sequence, hashes[end - 1])

    def _usable_pages(self, sequence: Sequence) -> int:
        """A draw or a score needs the row before it computed."""
        if not self._space.caching:
            return 0
        needed = min(sequence.goal, sequence.unscored.start) if sequence.unscored else sequence.goal
        return (needed - 1) // self._page_size
