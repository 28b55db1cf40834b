"""What a sequence takes from the prefix cache, and what it gives."""

from model_engine.cache.block_table import CacheSpace
from model_engine.sequence import Sequence


class Reuse:
    def __init__(self, space: CacheSpace) -> None:
        self._space = space
        self._page_size = space.page_size

    def hashes(self, sequence: Sequence) -> list[str]:
        return sequence.hashes.of(sequence.token_ids, self._page_size) if self._space.caching else []

    def find(self, sequence: Sequence) -> list[int]:
        """The cached pages that would take it on from where it is."""
        first, begun = divmod(sequence.computed, self._page_size)
        if begun or first >= (usable := self._usable_pages(sequence)):
            return []
        hashes = self.hashes(sequence)
        return self._space.pages.index.find(hashes[page] for page in range(first, usable))

    def catch_up(self, sequence: Sequence) -> None:
        """Skips what others have computed since it got its pages."""
        if sequence.table is not None and (pages := self.find(sequence)):
            sequence.table.adopt(sequence.computed // self._page_size, pages)
            sequence.computed += len(pages) * self._page_size

    def next_page(self, sequence: Sequence) -> str | None:
        """The hash of the page that it computes next, if that will be full."""
        hashes, page = self.hashes(sequence), sequence.computed // self._page_size
        return hashes[page] if page < len(hashes) else None

    def could_skip_next_page(self, sequence: Sequence) -> bool:
        page, begun = divmod(sequence.computed, self._page_size)
        return not begun and page < self._usable_pages(sequence)

    def publish(self, sequence: Sequence, since: int = 0) -> None:
        """Offers the pages that it has filled since that position."""
        first, end = since // self._page_size, sequence.computed // self._page_size
        if first < end and sequence.table is not None:
            sequence.table.publish(self.hashes(sequence)[first:end], first)

    def _usable_pages(self, sequence: Sequence) -> int:
        """A draw or a score needs the row before it computed."""
        if self._space.slotted or not self._space.caching:
            return 0
        needed = min(sequence.goal, sequence.unscored.start) if sequence.unscored else sequence.goal
        return (needed - 1) // self._page_size
