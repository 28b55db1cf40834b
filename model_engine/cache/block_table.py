"""Who holds which part of the pool.

A `BlockTable` is the only handle on pool memory: the pages that hold a sequence's positions, and one
slot for its state of fixed size. Every table has a slot, whether or not the model keeps anything
there, so the number of slots also bounds the number of sequences.
"""

from collections.abc import Callable

from model_engine.cache.allocator import Allocator


class CacheSpace:
    """The pool's books. The bytes are in `model_engine.cache.pool`."""

    def __init__(self, pages: int, page_size: int, slots: int) -> None:
        self.page_size = page_size
        self.pages = Allocator(pages)
        self.slots = Allocator(slots)
        # Copies the slot and a range of positions from one table to another. Whoever has the bytes sets it.
        self.copy: Callable[[BlockTable, BlockTable, range], None] = lambda source, target, positions: None

    @property
    def capacity_tokens(self) -> int:
        return self.pages.total * self.page_size

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def allocate(self, tokens: int) -> "BlockTable | None":
        needed = self.pages_for(tokens)
        if needed > self.pages.free or not self.slots.free:
            return None
        (slot,) = self.slots.take(1)
        return BlockTable(self, self.pages.take(needed), slot)


class BlockTable:
    def __init__(self, space: CacheSpace, pages: list[int], slot: int) -> None:
        self._space = space
        self._released = False
        self.pages = pages
        self.slot = slot

    def grow(self, tokens: int) -> bool:
        """Makes room for that many tokens in all, or changes nothing and says no."""
        assert not self._released
        missing = self._space.pages_for(tokens) - len(self.pages)
        if missing > self._space.pages.free:
            return False
        self.pages += self._space.pages.take(max(missing, 0))
        return True

    def share(self) -> "BlockTable":
        """A second handle on the same memory, which stays held until both are released."""
        assert not self._released
        self._space.pages.retain(self.pages)
        self._space.slots.retain([self.slot])
        return BlockTable(self._space, list(self.pages), self.slot)

    def branch(self, kept_tokens: int, tokens: int) -> "BlockTable | None":
        """A table with room for `tokens`, which starts as this one does and can then go its own way.

        Full pages are never written again, so they are shared. The page after them and the slot are copied.
        """
        assert not self._released
        shared = self.pages[: kept_tokens // self._space.page_size]
        shared_tokens = len(shared) * self._space.page_size
        if (table := self._space.allocate(tokens - shared_tokens)) is None:
            return None
        self._space.pages.retain(shared)
        table.pages[:0] = shared
        self._space.copy(self, table, range(shared_tokens, kept_tokens))
        return table

    def release(self) -> None:
        if not self._released:
            self._released = True
            self._space.pages.release(reversed(self.pages))
            self._space.slots.release([self.slot])
