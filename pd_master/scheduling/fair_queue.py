"""Shares a cluster among tenants, so that one who floods it does not delay the others.

A tenant's generations wait here, before the master's queue. One is let through at once if its tenant has no other in
the cluster. Any further one needs a node with room to spare, and the tenant with the fewest goes first. Some room
therefore stays free for a newcomer, and under contention each tenant holds the same number of sequences.

Nodes know nothing of tenants. They prefill by priority, so a generation also ranks lower the more its tenant runs.
"""

from collections import Counter
from collections.abc import Callable
from heapq import heappop, heappush

from pd_master.scheduling.generation import DispatchState


class FairQueue:
    def __init__(self) -> None:
        self._heaps: dict[str, list[tuple[int, int, DispatchState]]] = {}  # may still have entries that were discarded
        self._held: dict[str, set[DispatchState]] = {}
        self._released: set[DispatchState] = set()
        self._running: Counter[str] = Counter()

    def __len__(self) -> int:
        return sum(map(len, self._held.values()))

    def __contains__(self, generation: DispatchState) -> bool:
        return generation in self._held.get(generation.log.tenant, ())

    def has_its_share(self, tenant: str, limit: int) -> bool:
        """Whether a tenant has so much of a full queue that it, and not the others, should be refused."""
        return not tenant or len(self._held.get(tenant, ())) >= max(1, limit // len(self._held.keys() | {tenant}))

    def add(self, generation: DispatchState) -> None:
        log = generation.log
        self._held.setdefault(log.tenant, set()).add(generation)
        heappush(self._heaps.setdefault(log.tenant, []), (log.priority, generation.id, generation))

    def release(self, has_spare_room: Callable[[DispatchState], bool]) -> DispatchState | None:
        """Returns the next generation that may go on to the master's queue."""
        heads = [self._head(tenant) for tenant in self._held]
        heads.sort(
            key=lambda each: (bool(running := self._running[each.log.tenant]), each.log.priority, running, each.id)
        )
        for generation in heads:
            if not (running := self._running[generation.log.tenant]) or has_spare_room(generation):
                self.discard(generation)
                self._released.add(generation)
                self._running[generation.log.tenant] += 1
                generation.tenant_rank = running.bit_length()
                return generation
        return None

    def discard(self, generation: DispatchState) -> None:
        tenant = generation.log.tenant
        if generation in self._released:
            self._released.remove(generation)
            self._running -= Counter([tenant])
        elif generation in self:
            held = self._held[tenant]
            held.remove(generation)
            if not held:
                del self._held[tenant], self._heaps[tenant]
            elif len(self._heaps[tenant]) > 2 * len(held):
                self._heaps[tenant] = sorted(entry for entry in self._heaps[tenant] if entry[-1] in held)

    def _head(self, tenant: str) -> DispatchState:
        heap = self._heaps[tenant]
        while heap[0][-1] not in self._held[tenant]:
            heappop(heap)
        return heap[0][-1]
