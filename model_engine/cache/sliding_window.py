"""The pages of the layers that attend only to a sliding window.

These layers have a pool and a block table of their own. A sequence holds only the pages from its window's start to the
end of its next few chunks: as it advances, it releases the pages behind it and takes new ones. Full pages enter the
prefix cache as they do in the other pool, and a cache hit needs those of the window that ends there.
"""

from collections.abc import Sequence
from typing import NamedTuple

from baton_common.protocol.prefix_hash import window_name
from model_engine.cache.allocator import BlockAllocator

_MAX_DRAFT_ROWS = 16


def most_window_pages(window: int, page_size: int, step_tokens: int) -> int:
    """The most pages that a sequence holds, if it may compute `step_tokens` before it next releases any."""
    return -(-(window - 1) // page_size) + 1 + -(-max(step_tokens, _MAX_DRAFT_ROWS) // page_size)


class WindowPrefix(NamedTuple):
    """How a new table begins: the first position that it will have, and existing pages from that one's on."""

    start: int = 0
    pages: Sequence[int] = ()


FROM_THE_START = WindowPrefix()


class WindowPool:
    def __init__(self, pages: int, page_size: int, window: int, step_tokens: int) -> None:
        self.pages = BlockAllocator(pages)
        self.page_size = page_size
        self.window = window
        self.most_pages = most_window_pages(window, page_size, step_tokens)

    def first_seen(self, position: int) -> int:
        return max(0, position + 1 - self.window)

    def start_after(self, computed: int) -> int:
        """From where a sequence keeps its KV. That reaches a page further back than it needs, so that the same prompt
        can hit the cache: it would compute its last page again."""
        return self._page_start(self.first_seen(self._page_start(max(0, computed - 1))))

    def hit(self, hashes: Sequence[str], count: int, own: int = 0) -> WindowPrefix:
        """The cached pages to continue from after `count` pages, for a sequence that has computed `own` of them."""
        first = max(own, self.first_seen(count * self.page_size) // self.page_size)
        return WindowPrefix(first * self.page_size, self.find(hashes[first:count]))

    def find(self, hashes: Sequence[str]) -> list[int]:
        return self.pages.find(map(window_name, hashes))

    def pages_for(self, tokens: int, start: int) -> int:
        return min(-(-tokens // self.page_size) - start // self.page_size, self.most_pages)

    def taken_by(self, tokens: int, prefix: WindowPrefix) -> int:
        return self.pages.taken_by(self.pages_for(tokens, prefix.start), prefix.pages)

    def _page_start(self, position: int) -> int:
        return position - position % self.page_size


class WindowTable:
    """`pages` is indexed like any block table, but only the pages from the one of `start` on are held."""

    def __init__(self, pool: WindowPool, prefix: WindowPrefix) -> None:
        self._pool = pool
        self.start = prefix.start
        self.pages = [0] * self._first + list(prefix.pages)
        pool.pages.retain(prefix.pages)

    def prefix(self, end_page: int | None = None) -> WindowPrefix:
        return WindowPrefix(self.start, self.pages[self._first : end_page])

    def missing(self, tokens: int) -> int:
        return max(0, self._first + self._pool.pages_for(tokens, self.start) - len(self.pages))

    def grow(self, tokens: int) -> None:
        self.pages += self._pool.pages.take(self.missing(tokens))

    def start_after(self, computed: int) -> int:
        return max(self.start, self._pool.start_after(computed))

    def slide(self, computed: int) -> None:
        first, self.start = self._first, self.start_after(computed)
        self._pool.pages.release(self.pages[first : self._first])

    def skip(self, own: int, hit: WindowPrefix, tokens: int) -> bool:
        """Jumps over a cache hit, or changes nothing and returns False.

        It has computed `own` pages, which a transfer may be reading, so it keeps those that stay in the window.
        """
        pool, size = self._pool, self._pool.page_size
        hit_end = hit.start + len(hit.pages) * size
        start = max(self.start, pool.first_seen(hit_end) // size * size)
        first_kept = min(own, start // size)
        left_behind, blank = self.pages[self._first : first_kept], self.pages[own:]
        needed = pool.pages_for(tokens, start) - (own - first_kept)
        if pool.pages.taken_by(needed, hit.pages) > pool.pages.available + len(blank):
            return False
        pool.pages.retain(hit.pages)
        pool.pages.release(left_behind + blank)
        self.start = start
        self.pages[own:] = [0] * (hit.start // size - own) + list(hit.pages)
        self.grow(tokens)
        return True

    def publish(self, hashes: Sequence[str], first: int) -> None:
        """A page that a transfer has filled only from the middle on is left out."""
        whole = max(first, -(-self.start // self._pool.page_size))
        self._pool.pages.publish(map(window_name, hashes[whole - first :]), self.pages[whole:])

    def release(self) -> None:
        self._pool.pages.release(reversed(self.prefix().pages))

    @property
    def _first(self) -> int:
        return self.start // self._pool.page_size
