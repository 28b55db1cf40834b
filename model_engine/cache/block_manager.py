"""Block tables, and their allocation from the pool.

A `BlockTable` is the only handle on pool memory: the pages that hold a sequence's KV, and one slot for its recurrent
state. Every table has a slot even if the model has no such state, so the number of slots bounds the number of
sequences.
"""

from collections.abc import Callable, Sequence

from model_engine.cache.allocator import BlockAllocator


class BlockManager:
    """Allocates pages and slots by number. Their bytes are in `model_engine.cache.kv_pool`."""

    def __init__(
        self, pages: int, page_size: int, slots: int, *, caching: bool = True, recurrent: bool = False
    ) -> None:
        self.page_size = page_size
        self.pages = BlockAllocator(pages)
        self.slots = BlockAllocator(slots)
        self.caching = caching
        self.recurrent = recurrent  # if so, a sequence cannot continue from pages alone
        # Copies the slot and a range of positions between tables. The loader sets it to the model runner's.
        self.copy: Callable[[BlockTable, BlockTable, range], None] = lambda source, target, positions: None

    @property
    def capacity_tokens(self) -> int:
        return self.pages.total * self.page_size

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def pages_taken_by(self, tokens: int, shared: Sequence[int]) -> int:
        return self.pages.taken_by(self.pages_for(tokens), shared)

    def allocate(self, tokens: int, shared: Sequence[int] = ()) -> "BlockTable | None":
        """Returns a table with room for that many tokens, which begins with the `shared` pages, or None."""
        if self.pages_taken_by(tokens, shared) > self.pages.available or not self.slots.available:
            return None
        self.pages.retain(shared)
        (slot,) = self.slots.take(1)
        return BlockTable(self, [*shared, *self.pages.take(self.pages_for(tokens) - len(shared))], slot, set())


class BlockTable:
    def __init__(self, blocks: BlockManager, pages: list[int], slot: int, handles: set["BlockTable"]) -> None:
        self._blocks = blocks
        self._handles = handles  # all the tables that share this memory
        self.pages = pages
        self.slot = slot
        handles.add(self)

    def grow(self, tokens: int) -> bool:
        """Makes room for that many tokens in all, or changes nothing and returns False."""
        assert self in self._handles
        missing = self._blocks.pages_for(tokens) - len(self.pages)
        if missing > 0:
            if missing > self._blocks.pages.available:
                return False
            self.pages += self._blocks.pages.take(missing)
        return True

    def share(self) -> "BlockTable":
        """Returns a second handle on the same memory, which stays held until both are released."""
        assert self in self._handles
        return BlockTable(self._blocks, self.pages, self.slot, self._handles)

    def fork(self, kept_tokens: int, tokens: int) -> "BlockTable | None":
        """A table with room for `tokens`, which starts as this one does and can then go its own way.

        Full pages are never written again, so they are shared. The page after them and the slot are copied.
        """
        assert self in self._handles
        shared = self.pages[: kept_tokens // self._blocks.page_size]
        if table := self._blocks.allocate(tokens, shared):
            self._blocks.copy(self, table, range(len(shared) * self._blocks.page_size, kept_tokens))
        return table

    def adopt(self, first: int, pages: list[int]) -> None:
        """Replaces some of its own pages, which are still blank, with cached ones."""
        assert self in self._handles
        place = slice(first, first + len(pages))
        self._blocks.pages.retain(pages)
        self._blocks.pages.release(self.pages[place])
        self.pages[place] = pages

    def publish(self, hashes: Sequence[str], first: int = 0) -> None:
        """Enters full pages into the prefix cache."""
        assert self in self._handles
        if self._blocks.caching:
            self._blocks.pages.publish(hashes, self.pages[first : first + len(hashes)])

    def snapshot(self, name: str) -> bool:
        """Caches a copy of the slot, unless there is one of that name or no room, and returns whether it did."""
        assert self in self._handles
        if self._blocks.slots.find([name]) or (copy := self._blocks.allocate(0)) is None:
            return False
        self._blocks.copy(self, copy, range(0))
        self._blocks.slots.publish([name], [copy.slot])
        copy.release()
        return True

    def restore(self, snapshot: int) -> None:
        """Copies a snapshot into the slot, unless the table was given the snapshot's own slot."""
        assert self in self._handles
        if snapshot != self.slot:
            self._blocks.slots.retain([snapshot])
            source = BlockTable(self._blocks, [], snapshot, set())
            self._blocks.copy(source, self, range(0))
            source.release()

    def release(self) -> None:
        if self in self._handles:
            self._handles.remove(self)
            if not self._handles:
                self._blocks.pages.release(reversed(self.pages))
                self._blocks.slots.release([self.slot])
