"""Reference counts for a fixed number of equal cells: the pages of a pool, or its slots.

A cell is *held* while it has a reference. After that it is *cached* if the index knows it, and otherwise *free*.
"""

from collections.abc import Iterable

from model_engine.cache.prefix_index import PrefixCacheIndex


class BlockAllocator:
    def __init__(self, total: int) -> None:
        self.total = total
        self.index = PrefixCacheIndex()
        self._references = [0] * total
        # A stack, so that used cells are used again and the untouched rest of a pool costs no memory.
        self._free = list(reversed(range(total)))

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def cached(self) -> int:
        return len(self.index.unused)

    @property
    def available(self) -> int:
        return len(self._free) + len(self.index.unused)

    @property
    def held(self) -> int:
        return self.total - self.available

    def find(self, hashes: Iterable[str]) -> list[int]:
        return self.index.find(hashes)

    def taken_by(self, count: int, shared: Iterable[int]) -> int:
        """How many available cells a table of `count` would use. A shared cell that is held already costs none."""
        return count - sum(cell not in self.index.unused for cell in shared)

    def take(self, count: int) -> list[int]:
        assert count <= self.available, f"{count} cells are needed and {self.available} are available"
        cells = [self._free.pop() if self._free else self.index.evict() for _ in range(count)]
        for cell in cells:
            self._references[cell] = 1
        return cells

    def retain(self, cells: Iterable[int]) -> None:
        for cell in cells:
            if self._references[cell] == 0:
                assert cell in self.index.unused, f"cell {cell} is free"
                del self.index.unused[cell]
            self._references[cell] += 1

    def release(self, cells: Iterable[int]) -> None:
        for cell in cells:
            assert self._references[cell] > 0, f"cell {cell} is free"
            self._references[cell] -= 1
            if self._references[cell] > 0:
                continue
            if self.index.knows(cell):
                self.index.unused[cell] = None
            else:
                self._free.append(cell)

    def forget(self, cell_hash: str | None) -> None:
        """Frees the cell that is cached under that hash, if there is one and nobody holds it."""
        for cell in self.index.find([cell_hash or ""]):
            if cell in self.index.unused:
                self.index.unused.move_to_end(cell, last=False)
                self._free.append(self.index.evict())

    def publish(self, hashes: Iterable[str], cells: Iterable[int]) -> None:
        """Enters held cells into the prefix index. They must never be written again."""
        for cell_hash, cell in zip(hashes, cells, strict=False):
            if (twin := self.index.add(cell_hash, cell)) is not None:
                self._free.append(twin)
