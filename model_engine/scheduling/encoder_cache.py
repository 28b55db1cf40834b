"""The encoder's outputs for the media in a node's prompts: who holds them, and which are still to be encoded."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from baton_common.protocol.messages import MediaItem
from model_engine.cache.latents import LatentPool, OutOfPages
from model_engine.scheduling.sequence import Sequence

_FRAMES_PER_PAGE = 4
_DEFAULT_MAX_BYTES = 2 << 30  # two long contexts of wide rows would take tens of gigabytes
_SPARE_PAGES = 64  # since each item's last page may be nearly empty


class EncoderCache:
    def __init__(self, frame_shape: tuple[int, int] = (1, 1), tokens: int | None = 1, max_tokens: int = 0) -> None:
        """With None for `tokens`, it holds two of the longest prompts, or 2 GiB if that is less.

        The defaults suit a model with no encoder.
        """
        self._frame_tokens = frame_shape[0]
        page_tokens = _FRAMES_PER_PAGE * self._frame_tokens
        ample_pages = 2 * max_tokens // page_tokens + _SPARE_PAGES
        page_bytes = page_tokens * frame_shape[1] * np.dtype(np.float32).itemsize
        pages = math.ceil(tokens / page_tokens) if tokens else min(ample_pages, _DEFAULT_MAX_BYTES // page_bytes)
        self.pool = LatentPool(pages, _FRAMES_PER_PAGE, frame_shape, np.float32)
        self.holders: dict[Sequence, dict[str, MediaItem]] = {}  # each holder's items, by cache key

    def hold(self, sequence: Sequence, position: int) -> bool:
        """Reserves room for all the media beyond that position, or for none. Raises if they could never fit."""
        media_items = _by_key(sequence, position)
        if media_items.keys() <= self.holders.get(sequence, {}).keys():
            return True
        needed = sum(self.pool.pages_for(self._frames_of(item)) for item in media_items.values())
        if needed > self.pool.pages.total:
            raise OutOfPages(needed, self.pool.pages.total)
        held = self.holders.setdefault(sequence, {})
        try:
            for key, item in media_items.items():
                if key not in self.pool:
                    self.pool.allocate(key, self._frames_of(item), key)
                held[key] = item
        except OutOfPages:
            self.release(sequence)
            return False
        return True

    def release(self, sequence: Sequence) -> None:
        for key in self.holders.pop(sequence, {}):
            if not any(key in media_items for media_items in self.holders.values()):
                self.pool.free_sequence(key)

    def missing(self, sequence: Sequence) -> Iterator[tuple[str, MediaItem, int]]:
        """Yields the inputs of the sequence's held media that are not encoded yet, in order."""
        for key, item in self.holders.get(sequence, {}).items():
            for number in range(self.pool.written(key) // self._frames_per_input(item), len(item.starts)):
                yield key, item, number

    def add(self, key: str, item: MediaItem, number: int, rows: NDArray[np.float32]) -> None:
        """Stores one input's encoder output, unless nobody holds the item any more or it is not the next input."""
        count = self._frames_per_input(item)
        if key in self.pool and self.pool.written(key) // count == number:
            frames = np.pad(rows, ((0, -len(rows) % self._frame_tokens), (0, 0))).reshape(count, *self.pool.frame_shape)
            self.pool.append(key, frames[self.pool.written(key) % count :])

    def rows_in(self, sequence: Sequence, start: int, stop: int) -> Iterator[tuple[int, NDArray[np.float32]]]:
        """Yields the encoder outputs that replace the placeholders in those positions, each with its first position."""
        for item in sequence.media_items:
            count = self._frames_per_input(item)
            for number, first in enumerate(item.starts):
                if wanted := range(max(0, start - first), min(item.input_tokens, stop - first)):
                    frame, skipped = divmod(wanted.start, self._frame_tokens)
                    end_frame = -(-wanted.stop // self._frame_tokens)
                    frames = self.pool.read(_key(sequence, item), number * count + frame, number * count + end_frame)
                    yield first + wanted.start, frames.reshape(-1, frames.shape[2])[skipped:][: len(wanted)]

    def _frames_per_input(self, item: MediaItem) -> int:
        return -(-item.input_tokens // self._frame_tokens)

    def _frames_of(self, item: MediaItem) -> int:
        return len(item.starts) * self._frames_per_input(item)


def _key(sequence: Sequence, item: MediaItem) -> str:
    return f"{item.digest} {sequence.cache_salt}"


def _by_key(sequence: Sequence, position: int) -> dict[str, MediaItem]:
    return {_key(sequence, item): item for item in sequence.media_items if item.end > position}
