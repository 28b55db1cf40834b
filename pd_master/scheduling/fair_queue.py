"""Shares a cluster among tenants, so that one who floods it does not delay the others.

A tenant's generations wait here, before the master's queue. A *newcomer*, whose tenant has nothing else in the cluster,
is let through at once. Any further generation needs a node with room to spare, and the tenant that holds the fewest
sequences goes first. Some room therefore stays free for newcomers, and under contention the shares even out. That room
can still run out, as outputs grow. A newcomer then preempts the tenant that holds the most, whose generations come
back here and later go on with the same tokens.

Nodes know nothing of tenants. They schedule by priority, so a generation also ranks lower the more its tenant holds.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Mapping
from heapq import heappop, heappush
from typing import NamedTuple

from baton_common.scheduling.backfill import backfill_reserve, choices_to_reserve
from baton_common.scheduling.slo import OVERDUE_TURN
from pd_master.cluster.registry import NodeRecord, ReservedCapacity
from pd_master.scheduling.generation import DispatchState


class _TenantQueue:
    """One tenant's waiting generations, by priority and arrival. An overdue one gets a turn now and then."""

    def __init__(self) -> None:
        self.waiting: dict[DispatchState, None] = {}
        self.turns = 0
        self._heap: list[tuple[int, int, DispatchState]] = []  # may still have entries that were removed

    def add(self, generation: DispatchState) -> None:
        self.waiting[generation] = None
        heappush(self._heap, (generation.log.priority, generation.id, generation))

    def remove(self, generation: DispatchState) -> None:
        del self.waiting[generation]
        if len(self._heap) > 2 * len(self.waiting):
            self._heap = sorted((each.log.priority, each.id, each) for each in self.waiting)

    def head(self, overdue_before: float) -> DispatchState:
        oldest = next(iter(self.waiting))
        if self.turns % OVERDUE_TURN == 0 and oldest.queued_at < overdue_before:
            return oldest
        while self._heap[0][-1] not in self.waiting:
            heappop(self._heap)
        return self._heap[0][-1]


class Newcomer(NamedTuple):
    generation: DispatchState
    victims: list[DispatchState]  # which must leave their node to make room for it


class FairQueue:
    def __init__(
        self,
        overdue_s: float,
        generations: Mapping[int, DispatchState],
        unstarted: Container[DispatchState],
        decoders_for: Callable[[DispatchState], list[NodeRecord]],
    ) -> None:
        self._overdue_s = overdue_s
        self._generations = generations
        self._unstarted = unstarted
        self._decoders_for = decoders_for
        self._queues: defaultdict[str, _TenantQueue] = defaultdict(_TenantQueue)  # none is empty
        self._widths: dict[DispatchState, int] = {}  # the sequences of each generation that was let through
        self._held: Counter[str] = Counter()  # their sum for each tenant
        self._preempted_at: dict[DispatchState, float] = {}

    def __len__(self) -> int:
        return sum(len(queue.waiting) for queue in self._queues.values())

    def has_its_share(self, tenant: str, limit: int) -> bool:
        """Whether a tenant has so much of a full queue that it, and not the others, should be refused."""
        waiting = len(self._queues[tenant].waiting) if tenant in self._queues else 0
        return not tenant or waiting >= max(1, limit // len(self._queues.keys() | {tenant}))

    def add(self, generation: DispatchState) -> None:
        self._queues[generation.log.tenant].add(generation)

    def put_back(self, victim: DispatchState, now: float) -> None:
        self.discard(victim)
        self.add(victim)
        self._preempted_at[victim] = now

    def discard(self, generation: DispatchState) -> None:
        self._preempted_at.pop(generation, None)
        if generation in self._widths:
            self._held -= Counter({generation.log.tenant: self._widths.pop(generation)})
        elif (queue := self._queues.get(generation.log.tenant)) and generation in queue.waiting:
            self._leave_queue(generation)

    def release_newcomer(self, now: float) -> Newcomer | None:
        """One that was preempted counts only once it is overdue, or it would take its room straight back."""
        for generation in self._heads(now):
            is_preempted = generation in self._preempted_at
            if self._held[generation.log.tenant]:
                continue
            if not is_preempted or now - self._preempted_at[generation] > self._overdue_s:
                victims = [] if is_preempted else self._victims(generation)
                return Newcomer(self._release(generation), victims)
        return None

    def release_fitting(self, now: float) -> DispatchState | None:
        """One that no node can take goes on too, since only the master's queue lets it time out."""
        for generation in self._heads(now):
            decoders, spare = self._decoders_for(generation), bool(self._held[generation.log.tenant])
            if not decoders or any(max(self._shortage(generation, node, spare=spare)) <= 0 for node in decoders):
                return self._release(generation)
        return None

    def _heads(self, now: float) -> list[DispatchState]:
        heads = [queue.head(now - self._overdue_s) for queue in self._queues.values()]
        return sorted(heads, key=lambda each: (each.log.priority, self._held[each.log.tenant], each.id))

    def _release(self, generation: DispatchState) -> DispatchState:
        tenant = generation.log.tenant
        self._queues[tenant].turns += 1
        self._leave_queue(generation)
        self._widths[generation] = len(generation.log.outputs)
        self._held[tenant] += self._widths[generation]
        generation.tenant_rank = (self._held[tenant] - 1).bit_length()
        return generation

    def _leave_queue(self, generation: DispatchState) -> None:
        (queue := self._queues[generation.log.tenant]).remove(generation)
        if not queue.waiting:
            del self._queues[generation.log.tenant]

    def _shortage(self, generation: DispatchState, node: NodeRecord, *, spare: bool = False) -> ReservedCapacity:
        """What the node lacks for it, beside all that is on its way there and, with `spare`, the newcomers' room."""
        width = choices_to_reserve(len(generation.log.outputs), node.info.max_sequences)
        needs = [node.capacity_for(generation.log.next_length, width), *node.incoming.values()]
        for each in (self._generations[log_id] for log_id in node.assigned.keys() - node.incoming.keys()):
            if each in self._unstarted:
                needs.append(node.capacity_for(len(each.log), len(each.log.outputs)))
        if spare:
            needs.append(ReservedCapacity(*map(backfill_reserve, (node.load.pages.total, node.info.max_sequences))))
        pages, sequences = map(sum, zip(*needs, strict=True))
        return ReservedCapacity(pages - node.load.room_pages, sequences - node.load.room_sequences)

    def _victims(self, newcomer: DispatchState) -> list[DispatchState]:
        shortages = {node: self._shortage(newcomer, node) for node in self._decoders_for(newcomer)}
        if any(max(shortage) <= 0 for shortage in shortages.values()):
            return []
        by_node = (self._victims_on(node, shortage, newcomer) for node, shortage in shortages.items())
        return min(filter(None, by_node), key=len, default=[])

    def _victims_on(self, node: NodeRecord, shortage: ReservedCapacity, newcomer: DispatchState) -> list[DispatchState]:
        """The youngest generations of whoever holds the most, or none if those cannot make up the shortage.

        The youngest are also those that the node itself preempts. They hold no pages then, but would be first in line.
        """
        on_node = [self._generations[log_id] for log_id in node.assigned]
        pageless = node.load.waiting - sum(len(each.log.outputs) for each in on_node if each in self._unstarted)
        candidates = [each for each in on_node if self._may_preempt(each, newcomer)]
        victims, held, (pages, sequences) = list[DispatchState](), self._held.copy(), shortage
        while candidates and max(pages, sequences) > 0:
            victim = max(candidates, key=lambda each: (held[each.log.tenant], each.priority, each.id))
            if held[victim.log.tenant] <= len(newcomer.log.outputs):
                break
            candidates.remove(victim)
            victims.append(victim)
            held[victim.log.tenant] -= (width := self._widths[victim])
            if victim not in self._unstarted and (pageless := pageless - width) >= 0:
                continue
            outputs = sum(map(len, victim.log.outputs.values()))
            pages -= node.pages_for(len(victim.log.prompt) - victim.cached_tokens + outputs)
            sequences -= width
        return victims if max(pages, sequences) <= 0 else []

    def _may_preempt(self, generation: DispatchState, newcomer: DispatchState) -> bool:
        """One that has been preempted must get to run before it is preempted again."""
        is_returning = generation in self._preempted_at and generation in self._unstarted
        return generation in self._widths and generation.log.priority >= newcomer.log.priority and not is_returning
