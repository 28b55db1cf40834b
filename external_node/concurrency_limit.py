"""Which answers the engine works on, and in what order the others follow.

To llama.cpp a seat is a slot, with the KV of the last answer that sat there. Its slots share one pool, and when that
runs out it fails them all. So for such an engine an answer also waits until the pool has room for it.
"""

import asyncio
from bisect import insort
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from operator import attrgetter, eq
from typing import NamedTuple

from external_node.choice_generator import ChoiceGenerator

_HEADROOM_TOKENS = 256  # few answers get as long as they may, so each is given room for only so many more


class QueuePosition(NamedTuple):
    priority: int
    number: int


@dataclass(eq=False)
class _Waiter:
    writer: ChoiceGenerator
    turn: QueuePosition
    seated: asyncio.Event = field(default_factory=asyncio.Event)


class ConcurrencyLimit:
    def __init__(self, count: int, kv_tokens: int | None, page_size: int) -> None:
        self._kv_tokens = kv_tokens
        self.page_size = page_size
        self._free: dict[int, list[str]] = {seat: [] for seat in range(count)}  # with their pages; longest free first
        self._taken: dict[ChoiceGenerator, int] = {}
        self._queue: list[_Waiter] = []

    @property
    def seated(self) -> Collection[ChoiceGenerator]:
        return self._taken

    def limit_to(self, kv_tokens: int) -> None:
        self._kv_tokens = kv_tokens

    @asynccontextmanager
    async def taken(self, writer: ChoiceGenerator, turn: QueuePosition) -> AsyncIterator[int]:
        insort(self._queue, waiter := _Waiter(writer, turn), key=attrgetter("turn"))
        try:
            self._admit()
            await waiter.seated.wait()
            yield self._taken[writer]
        finally:
            if writer in self._taken:
                self._free[self._taken.pop(writer)] = writer.page_hashes(self.page_size)
            else:
                self._queue.remove(waiter)
            asyncio.get_running_loop().call_soon(self._admit)  # after one that was crowded out is back in its place

    def _admit(self) -> None:
        while self._queue and self._free and self._has_room_for(self._queue[0].writer):
            waiter = self._queue.pop(0)
            seat = self._taken[waiter.writer] = self._best_seat(waiter.writer)
            del self._free[seat]
            waiter.seated.set()

    def _has_room_for(self, writer: ChoiceGenerator) -> bool:
        if self._kv_tokens is None or not self._taken:
            return True
        needs = (min(len(each) + _HEADROOM_TOKENS, each.order.max_length) for each in (writer, *self._taken))
        return sum(needs) <= self._kv_tokens

    def _best_seat(self, writer: ChoiceGenerator) -> int:
        """The one with most of its log, unless that would overwrite much for little."""
        pages = writer.page_hashes(self.page_size)
        shared = {seat: sum(map(eq, pages, held)) for seat, held in self._free.items()}
        best = max(shared, key=shared.__getitem__)
        return best if 4 * shared[best] > len(self._free[best]) or 2 * shared[best] > len(pages) else next(iter(shared))
