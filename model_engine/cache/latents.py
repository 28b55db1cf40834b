"""A paged pool for an encoder's outputs (latents) for images, video and audio. It is public: see docs/media.md.

A page holds a fixed number of frames of one shape, and each sequence of frames has a block table. A sequence that is
given a digest begins with the pages that are cached under it, and its own stay cached until their room is needed.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from model_engine.cache.allocator import BlockAllocator
from model_engine.cache.state import cells_of


class OutOfPages(MemoryError):
    def __init__(self, needed: int, free: int) -> None:
        super().__init__(f"{needed} pages of the latent pool are needed, and {free} are free")
        self.needed = needed
        self.free = free  # the cached ones included


@dataclass
class _LatentPoolEntry:
    pages: list[int]
    hashes: list[str]
    num_frames: int
    written: int


class LatentPool:
    def __init__(
        self, num_pages: int, frames_per_page: int, frame_shape: tuple[int, ...], dtype: DTypeLike = np.float16
    ) -> None:
        if min(num_pages, frames_per_page, *frame_shape) < 1:
            raise ValueError("the numbers of pages and frames, and a frame's sides, must be at least 1")
        self.pages = BlockAllocator(num_pages)
        self.frames_per_page = frames_per_page
        self.frame_shape = tuple(frame_shape)
        self._frames = np.zeros((num_pages * frames_per_page, *frame_shape), dtype)  # committed as it is first used
        self._tables: dict[Hashable, _LatentPoolEntry] = {}

    def __contains__(self, sequence_id: Hashable) -> bool:
        return sequence_id in self._tables

    def pages_for(self, num_frames: int) -> int:
        return -(-num_frames // self.frames_per_page)

    def allocate(self, sequence_id: Hashable, num_frames: int, digest: str | None = None) -> list[int]:
        """Returns the block table. If there is no room, it raises `OutOfPages` and changes nothing."""
        if sequence_id in self._tables:
            raise ValueError(f"sequence {sequence_id!r} has pages already")
        if num_frames < 1:
            raise ValueError("a sequence must have at least one frame")
        count = self.pages_for(num_frames)
        hashes = [] if digest is None else [f"{digest}/{num_frames}/{page}" for page in range(count)]
        found = self.pages.find(hashes)
        if (needed := self.pages.taken_by(count, found)) > self.pages.available:
            raise OutOfPages(needed, self.pages.available)
        self.pages.retain(found)
        pages = [*found, *self.pages.take(count - len(found))]
        self._tables[sequence_id] = _LatentPoolEntry(
            pages, hashes, num_frames, min(num_frames, len(found) * self.frames_per_page)
        )
        return list(pages)

    def written(self, sequence_id: Hashable) -> int:
        """Returns how many of the sequence's frames have been written."""
        return self._tables[sequence_id].written

    def append(self, sequence_id: Hashable, frames: NDArray[Any]) -> None:
        table, frames = self._tables[sequence_id], np.asarray(frames)
        room = table.num_frames - table.written
        if frames.shape[1:] != self.frame_shape or len(frames) > room:
            raise ValueError(f"there is room for {room} frames of {self.frame_shape}, and these are {frames.shape}")
        self._frames[cells_of(table.pages, self.frames_per_page, table.written, table.written + len(frames))] = frames
        table.written += len(frames)
        finished = len(table.pages) if len(frames) == room else table.written // self.frames_per_page
        self.pages.publish(table.hashes[:finished], table.pages)

    def read(self, sequence_id: Hashable, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        """Returns a copy of those frames, and by default of all that are written."""
        table = self._tables[sequence_id]
        stop = table.written if stop is None else stop
        if not 0 <= start <= stop <= table.written:
            raise IndexError(f"frames {start} to {stop} are asked for, and {table.written} are written")
        return self._frames[cells_of(table.pages, self.frames_per_page, start, stop)]

    def free_sequence(self, sequence_id: Hashable) -> None:
        """Releases the sequence's pages, if it has any."""
        if table := self._tables.pop(sequence_id, None):
            self.pages.release(reversed(table.pages))
