"""The packed weights, cached in one file that all of a host's nodes map into memory.

The file holds the arrays, and then a checksum of both their content and their layout. A file that is damaged, or was
written by other code, fails that one check and is written again.

The page cache holds a file once, in the NUMA domains of the process that first touched it. So a process with a memory
policy shares a file only with those whose policy names the same domains.
"""

import logging
import mmap
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from baton_common.settings import CpuIsa
from baton_common.system import disk_cache, numa
from model_engine.backends.cpu.packing import PackedBiases, PackedMatrix, PackedVector
from model_engine.backends.cpu.target import PANEL
from model_engine.execution.build_digest import build_digest
from model_engine.weights import WeightLoader

logger = logging.getLogger(__name__)

_ALIGNMENT_BYTES = 64
_CHECKSUM_BYTES = 16
_HUGE_PAGE_BYTES = 2 << 20


class PackedFileEntry:
    """One array of the file. `array` is set once the file is loaded."""

    array: NDArray[Any]

    def __init__(self, offset: int) -> None:
        self.offset = offset


class PackedWeightFile:
    def __init__(self, source: WeightLoader, isa: CpuIsa, cache_folder: Path, max_cache_bytes: int) -> None:
        self._source = source
        self._max_cache_bytes = max_cache_bytes
        self._build = build_digest()
        name = f"{source.digest}-{source.precision}-{isa}{PANEL}{source.shard}"
        if domains := numa.policy_domains():
            name += f"-numa{'_'.join(map(str, domains))}"
        self._path = cache_folder / "weights" / name
        self._entries: dict[PackedVector | PackedBiases | PackedMatrix, PackedFileEntry] = {}
        self.size_bytes = 0

    def declare(self, recipe: PackedVector | PackedBiases | PackedMatrix) -> PackedFileEntry:
        if recipe not in self._entries:
            self._entries[recipe] = PackedFileEntry(self.size_bytes)
            self.size_bytes += recipe.layout.itemsize
            self.size_bytes += -self.size_bytes % _ALIGNMENT_BYTES
        return self._entries[recipe]

    def load(self) -> None:
        self._pin = disk_cache.DiskCachePin(self._path)
        with disk_cache.locked(self._path):
            if (mapping := self._map_if_intact()) is None:
                logger.info("packing %.0f MB of weights; later starts reuse them", self.size_bytes / 1e6)
                self._write()
                mapping = self._map_if_intact()
        assert mapping is not None, f"{self._path} changed as it was written"
        for recipe, packed in self._entries.items():
            packed.array = np.frombuffer(mapping, recipe.layout, 1, packed.offset)[0]

    def _hasher(self) -> xxhash.xxh3_128:
        return xxhash.xxh3_128(f"{self._path.name} {self._build} {list(self._entries)}".encode())

    def _map_if_intact(self) -> mmap.mmap | None:
        if not self._path.is_file() or self._path.stat().st_size != self.size_bytes + _CHECKSUM_BYTES:
            return None
        with self._path.open("rb") as file:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        with suppress(AttributeError, OSError):  # a hint, which not every system takes
            mapping.madvise(mmap.MADV_HUGEPAGE)
        hasher = self._hasher()
        hasher.update(memoryview(mapping)[: self.size_bytes])
        return mapping if hasher.digest() == mapping[self.size_bytes :] else None

    def _write(self) -> None:
        """Writes whole huge pages, since the page cache keeps a file in the pieces in which it was written."""
        self._path.unlink(missing_ok=True)  # a stale copy would take the room of the new one
        disk_cache.evict(self._path.parent, self._max_cache_bytes, self.size_bytes)
        hasher, pending = self._hasher(), bytearray()
        with disk_cache.replacing(self._path) as file:
            for block in self._blocks():
                hasher.update(block)
                pending += block
                if len(pending) >= _HUGE_PAGE_BYTES:
                    file.write(pending[:_HUGE_PAGE_BYTES])
                    del pending[:_HUGE_PAGE_BYTES]
            file.write(pending + hasher.digest())

    def _blocks(self) -> Iterator[memoryview | bytes]:
        """The arrays and their padding, in blocks no larger than a huge page."""
        for recipe in self._entries:
            data = np.frombuffer(recipe.pack(self._source), np.uint8)
            for start in range(0, len(data), _HUGE_PAGE_BYTES):
                yield data[start : start + _HUGE_PAGE_BYTES].data
            yield bytes(-len(data) % _ALIGNMENT_BYTES)
