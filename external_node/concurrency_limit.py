"""Decides which choices the engine works on at once, and in what order the waiting ones follow.

Each running choice holds a numbered slot. In llama.cpp that is a real slot, which keeps the KV of its last request.
Its slots share one KV pool, and when that runs out it fails them all. So there a choice also waits for room in it.
"""

import asyncio
from bisect import insort
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from operator import attrgetter, eq
from typing import NamedTuple

from external_node.choice_generator import ExternalChoiceRunner

_HEADROOM_TOKENS = 256  # few outputs reach their limit, so each choice reserves only this many more tokens


class ConcurrencyQueueKey(NamedTuple):
    priority: int
    arrival: int


@dataclass(eq=False)
class _QueuedChoice:
    choice: ExternalChoiceRunner
    position: ConcurrencyQueueKey
    admitted: asyncio.Event = field(default_factory=asyncio.Event)


class ExternalConcurrencyLimit:
    def __init__(self, slots: int, kv_tokens: int | None, page_size: int) -> None:
        self.kv_tokens = kv_tokens  # None if the engine shares out its KV cache itself
        self.page_size = page_size
        self.running: dict[ExternalChoiceRunner, int] = {}  # the slot of each
        self._free: dict[int, list[str]] = {slot: [] for slot in range(slots)}  # their page hashes; oldest slot first
        self._queue: list[_QueuedChoice] = []

    @asynccontextmanager
    async def acquire(self, choice: ExternalChoiceRunner, position: ConcurrencyQueueKey) -> AsyncIterator[int]:
        insort(self._queue, queued := _QueuedChoice(choice, position), key=attrgetter("position"))
        try:
            self._admit()
            await queued.admitted.wait()
            yield self.running[choice]
        finally:
            if choice in self.running:
                self._free[self.running.pop(choice)] = choice.page_hashes(self.page_size)
            else:
                self._queue.remove(queued)
            asyncio.get_running_loop().call_soon(self._admit)  # later, so that a preempted choice requeues first

    def _admit(self) -> None:
        while self._queue and self._free and self._has_room_for(self._queue[0].choice):
            queued = self._queue.pop(0)
            slot = self.running[queued.choice] = self._best_slot(queued.choice)
            del self._free[slot]
            queued.admitted.set()

    def _has_room_for(self, choice: ExternalChoiceRunner) -> bool:
        if self.kv_tokens is None or not self.running:
            return True
        needs = (min(len(each) + _HEADROOM_TOKENS, each.command.max_length) for each in (choice, *self.running))
        return sum(needs) <= self.kv_tokens

    def _best_slot(self, choice: ExternalChoiceRunner) -> int:
        """The free slot with the longest cached prefix, or the oldest if a short hit would overwrite a long prefix."""
        pages = choice.page_hashes(self.page_size)
        shared = {slot: sum(map(eq, pages, held)) for slot, held in self._free.items()}
        best = max(shared, key=shared.__getitem__)
        return best if 4 * shared[best] > len(self._free[best]) or 2 * shared[best] > len(pages) else next(iter(shared))
