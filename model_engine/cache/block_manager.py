"""Block tables, and their allocation from the pool.

A `BlockTable` is the only handle on pool memory: the pages that hold a sequence's KV, and one slot for its recurrent
state. Every table has a slot even if the model has no such state, so the number of slots bounds the number of
sequences. If some layers have a sliding window, it has a second list of pages for those; see `sliding_window`.
"""

from collections.abc import Callable, Sequence

from baton_common.protocol.prefix_hash import snapshot_name, window_name
from model_engine.cache.allocator import BlockAllocator
from model_engine.cache.sliding_window import FROM_THE_START, WindowPool, WindowPrefix, WindowTable


class BlockManager:
    """Allocates pages and slots by number. Their bytes are in `model_engine.cache.kv_pool`."""

    def __init__(
        self,
        pages: int,
        page_size: int,
        slots: int,
        *,
        caching: bool = True,
        recurrent: bool = False,
        window: WindowPool | None = None,
    ) -> None:
        assert not window or window.pages.total >= min(pages, window.most_pages), "the longest sequence must fit"
        assert not (window and recurrent), "a cache hit would have to satisfy both"
        self.window = window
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

    @property
    def allocators(self) -> list[BlockAllocator]:
        return [self.pages, self.slots, *([self.window.pages] if self.window else [])]

    def allocator_of(self, name: str) -> BlockAllocator:
        """The allocator whose index has that page or snapshot, if it is cached."""
        if self.window and name.endswith(window_name("")):
            return self.window.pages
        return self.slots if name.endswith(snapshot_name("")) else self.pages

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def pages_taken_by(self, tokens: int, shared: Sequence[int]) -> int:
        return self.pages.taken_by(self.pages_for(tokens), shared)

    def allocate(
        self, tokens: int, shared: Sequence[int] = (), prefix: WindowPrefix = FROM_THE_START
    ) -> "BlockTable | None":
        """Returns a table with room for that many tokens, which begins with the `shared` pages, or None."""
        if self.pages_taken_by(tokens, shared) > self.pages.available or not self.slots.available:
            return None
        if self.window and self.window.taken_by(tokens, prefix) > self.window.pages.available:
            return None
        self.pages.retain(shared)
        (slot,) = self.slots.take(1)
        table = BlockTable(self, list(shared), slot, set(), WindowTable(self.window, prefix) if self.window else None)
        table.grow(tokens)
        return table


class BlockTable:
    def __init__(
        self,
        blocks: BlockManager,
        pages: list[int],
        slot: int,
        handles: set["BlockTable"],
        window: WindowTable | None = None,
    ) -> None:
        self._blocks = blocks
        self._handles = handles  # all the tables that share this memory
        self.pages = pages
        self.slot = slot
        self.window = window
        self._backup: BlockTable | None = None
        handles.add(self)

    @property
    def window_pages(self) -> list[int]:
        return self.window.pages if self.window else []

    def has_room(self, tokens: int) -> bool:
        return self._blocks.pages_for(tokens) <= len(self.pages) and not (self.window and self.window.missing(tokens))

    def grow(self, tokens: int) -> bool:
        """Makes room for that many tokens in all, or changes nothing and returns False."""
        assert self in self._handles
        blocks, missing = self._blocks, self._blocks.pages_for(tokens) - len(self.pages)
        if missing > blocks.pages.available:
            return False
        if self.window and blocks.window:
            if self.window.missing(tokens) > blocks.window.pages.available:
                return False
            self.window.grow(tokens)
        if missing > 0:
            self.pages += blocks.pages.take(missing)
        return True

    def share(self, pinned_tokens: int = 0) -> "BlockTable":
        """Returns a second handle on the same memory, which stays held until both are released.

        With `pinned_tokens`, it keeps the sliding window that ends there, however far the sequence goes on.
        """
        assert self in self._handles
        pool, window = self._blocks.window, self.window
        if pinned_tokens and pool and window:
            window = WindowTable(pool, window.prefix(self._blocks.pages_for(pinned_tokens)))
        return BlockTable(self._blocks, self.pages, self.slot, self._handles, window)

    def fork(self, kept_tokens: int, tokens: int, prefix: WindowPrefix | None = None) -> "BlockTable | None":
        """A table with room for `tokens`, which starts as this one does and can then go its own way.

        Full pages are never written again, so they are shared. The page after them and the slot are copied. With a
        `prefix`, the sliding window begins as that says, and not as this table's.
        """
        assert self in self._handles
        shared = self.pages[: kept_tokens // self._blocks.page_size]
        prefix = prefix or (self.window.prefix(len(shared)) if self.window else FROM_THE_START)
        if table := self._blocks.allocate(tokens, shared, prefix):
            self._blocks.copy(self, table, range(len(shared) * self._blocks.page_size, kept_tokens))
        return table

    def adopt(self, first: int, pages: list[int], prefix: WindowPrefix = FROM_THE_START) -> bool:
        """Replaces some of its own pages, which are still blank, with cached ones, unless the window finds no room."""
        assert self in self._handles
        if self.window and not self.window.skip(first, prefix, len(self.pages) * self._blocks.page_size):
            return False
        place = slice(first, first + len(pages))
        self._blocks.pages.retain(pages)
        self._blocks.pages.release(self.pages[place])
        self.pages[place] = pages
        return True

    def publish(self, hashes: Sequence[str], first: int = 0) -> None:
        """Enters full pages into the prefix cache."""
        assert self in self._handles
        if self._blocks.caching:
            self._blocks.pages.publish(hashes, self.pages[first : first + len(hashes)])
            if self.window:
                self.window.publish(hashes, first)

    def snapshot(self, name: str) -> bool:
        """Caches a copy of the slot, unless there is one of that name or no room, and returns whether it did."""
        assert self in self._handles
        if self._blocks.slots.find([name]) or (copy := self._copy_of_slot()) is None:
            return False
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

    def back_up(self) -> bool:
        """Keeps a copy of the slot to roll back to, unless it has one already. Returns False if there is no room."""
        self._backup = self._backup or self._copy_of_slot()
        return self._backup is not None

    def roll_back(self) -> None:
        assert self._backup is not None
        self._blocks.copy(self._backup, self, range(0))

    def drop_backup(self) -> None:
        if self._backup:
            self._backup.release()
            self._backup = None

    def release(self) -> None:
        if self in self._handles:
            self.drop_backup()
            self._handles.remove(self)
            if self.window and all(each.window is not self.window for each in self._handles):
                self.window.release()
            if not self._handles:
                self._blocks.pages.release(reversed(self.pages))
                self._blocks.slots.release([self.slot])

    def _copy_of_slot(self) -> "BlockTable | None":
        if copy := self._blocks.allocate(0):
            self._blocks.copy(self, copy, range(0))
        return copy
