"""The latents of the clips in a node's prompts: who holds them, and which pieces are still to be encoded."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from baton_common.protocol.messages import MediaItem
from model_engine.cache.latents import LatentPool, OutOfPages
from model_engine.scheduling.sequence import Sequence

_FRAMES_PER_PAGE = 4
_SPARE_PAGES = 64  # since each clip's last page may be nearly empty


class EncoderCache:
    def __init__(self, frame_shape: tuple[int, int] = (1, 1), tokens: int | None = 1, max_tokens: int = 0) -> None:
        """With None for `tokens`, it holds two of the longest prompts. The defaults are for want of an encoder."""
        self._frame_tokens = frame_shape[0]
        page_tokens = _FRAMES_PER_PAGE * self._frame_tokens
        pages = math.ceil(tokens / page_tokens) if tokens else 2 * max_tokens // page_tokens + _SPARE_PAGES
        self.pool = LatentPool(pages, _FRAMES_PER_PAGE, frame_shape, np.float32)
        self.holders: dict[Sequence, dict[str, MediaItem]] = {}  # their clips, by key

    def hold(self, sequence: Sequence, position: int) -> bool:
        """Takes room for the clips that reach beyond the position, for all or none. Raises if they never fit."""
        media_items = _by_key(sequence, position)
        if media_items.keys() <= self.holders.get(sequence, {}).keys():
            return True
        needed = sum(self.pool.pages_for(self._frames_of(clip)) for clip in media_items.values())
        if needed > self.pool.pages.total:
            raise OutOfPages(needed, self.pool.pages.total)
        held = self.holders.setdefault(sequence, {})
        try:
            for key, clip in media_items.items():
                if key not in self.pool:
                    self.pool.allocate(key, self._frames_of(clip), key)
                held[key] = clip
        except OutOfPages:
            self.release(sequence)
            return False
        return True

    def release(self, sequence: Sequence) -> None:
        for key in self.holders.pop(sequence, {}):
            if not any(key in media_items for media_items in self.holders.values()):
                self.pool.free_sequence(key)

    def missing(self, sequence: Sequence) -> Iterator[tuple[str, MediaItem, int]]:
        """The pieces of its held clips that are not there yet, in order."""
        for key, clip in self.holders.get(sequence, {}).items():
            for piece in range(self.pool.written(key) // self._frames_per_piece(clip), len(clip.starts)):
                yield key, clip, piece

    def add(self, key: str, clip: MediaItem, piece: int, rows: NDArray[np.float32]) -> None:
        """Drops a piece that nobody holds any more, or that is not the next."""
        count = self._frames_per_piece(clip)
        if key in self.pool and self.pool.written(key) // count == piece:
            frames = np.pad(rows, ((0, -len(rows) % self._frame_tokens), (0, 0))).reshape(count, *self.pool.frame_shape)
            self.pool.append(key, frames[self.pool.written(key) % count :])

    def rows_in(self, sequence: Sequence, start: int, stop: int) -> Iterator[tuple[int, NDArray[np.float32]]]:
        """What stands in place of the placeholders among those positions, each run with its first position."""
        for clip in sequence.media_items:
            count = self._frames_per_piece(clip)
            for piece, first in enumerate(clip.starts):
                if first < stop and start < first + clip.input_tokens:
                    frames = self.pool.read(_key(sequence, clip), piece * count, (piece + 1) * count)
                    rows = frames.reshape(-1, frames.shape[2])[: clip.input_tokens]
                    yield max(first, start), rows[max(0, start - first) : stop - first]

    def _frames_per_piece(self, clip: MediaItem) -> int:
        return -(-clip.input_tokens // self._frame_tokens)

    def _frames_of(self, clip: MediaItem) -> int:
        return len(clip.starts) * self._frames_per_piece(clip)


def _key(sequence: Sequence, clip: MediaItem) -> str:
    return f"{clip.digest} {sequence.cache_salt}"


def _by_key(sequence: Sequence, position: int) -> dict[str, MediaItem]:
    return {_key(sequence, clip): clip for clip in sequence.media_items if clip.end > position}
