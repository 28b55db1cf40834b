"""Live migration of streams, with their KV, off a node that is draining, has switched to prefill or has too many.

A stream keeps running while its KV is copied under the number of its next attempt. That attempt begins only once
the copy is complete, so a migration that is refused or loses its target costs the stream nothing.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from baton_common.protocol.messages import AbortCommand, Attempt, MigrateCommand, RoleName
from baton_common.scheduling.slo import SloLimits
from pd_master.cluster.registry import NodeRecord, ReservedCapacity
from pd_master.scheduling.actions import SendToNode
from pd_master.scheduling.cost_model import RoutingCostModel
from pd_master.scheduling.generation import DispatchState
from pd_master.scheduling.selectors import Selector
from pd_master.scheduling.token_log import TokenLog

# A target catches up on each stream that it takes over, and a few at a time keep that step short.
_MAX_PER_SOURCE = 2


@dataclass(frozen=True)
class PendingMigration:
    source: NodeRecord
    target: NodeRecord
    attempt: Attempt  # the one that will run on the target
    capacity: ReservedCapacity  # what is reserved for it there
    target_role: RoleName  # when it was chosen


class MigrationTracker:
    def __init__(self, select: Selector, limits: SloLimits, timeout_s: float) -> None:
        self._limits = limits
        self._select = select
        self._timeout_s = timeout_s
        self._migrations: dict[DispatchState, PendingMigration] = {}

    def get(self, generation: DispatchState) -> PendingMigration | None:
        return self._migrations.get(generation)

    def towards(self, target: NodeRecord) -> list[DispatchState]:
        return [generation for generation, migration in self._migrations.items() if migration.target is target]

    @property
    def paths(self) -> dict[DispatchState, tuple[NodeRecord, NodeRecord]]:
        return {generation: (migration.source, migration.target) for generation, migration in self._migrations.items()}

    def target_without_kv(
        self, generation: DispatchState, source: NodeRecord, candidates: list[NodeRecord]
    ) -> NodeRecord | None:
        """Picks a node to recompute the stream's KV, but only if the source can reach no node with room for it."""
        if generation in self._migrations or all(map(source.reaches, candidates)):
            return None
        targets = _with_room(generation.log, candidates)
        return None if not targets or any(map(source.reaches, targets)) else self._best(generation.log, targets)

    def start(self, generation: DispatchState, source: NodeRecord, candidates: list[NodeRecord]) -> list[SendToNode]:
        """Starts a migration, unless the stream must wait for its turn or for a target with room."""
        outgoing = sum(each.source is source for each in self._migrations.values())
        if generation in self._migrations or outgoing >= _MAX_PER_SOURCE:
            return []
        if not (targets := _with_room(generation.log, filter(source.reaches, candidates))):
            return []
        target = self._best(generation.log, targets)
        migration = PendingMigration(
            source, target, generation.new_attempt(), capacity_of(generation.log, target), target.role
        )
        self._migrations[generation] = migration
        target.incoming[generation.id] = migration.capacity
        command = MigrateCommand(generation.attempt, migration.attempt, target.info.kv_address, self._timeout_s)
        return [SendToNode(source, command)]

    def finish(self, generation: DispatchState) -> PendingMigration:
        migration = self._migrations.pop(generation)
        del migration.target.incoming[generation.id]
        return migration

    def cancel(self, generation: DispatchState) -> list[SendToNode]:
        if generation not in self._migrations:
            return []
        migration = self.finish(generation)
        return [SendToNode(migration.target, AbortCommand(migration.attempt))]

    def _best(self, log: TokenLog, targets: list[NodeRecord]) -> NodeRecord:
        return self._select(targets, RoutingCostModel(log, self._limits, targets).decode_cost)


def _with_room(log: TokenLog, nodes: Iterable[NodeRecord]) -> list[NodeRecord]:
    return [node for node in nodes if node.has_capacity(capacity_of(log, node))]


def capacity_of(log: TokenLog, target: NodeRecord) -> ReservedCapacity:
    """Returns what the log holds on that node while it runs. Its choices share the prompt's full pages."""
    shared = len(log.prompt) // target.info.page_size
    own = [target.pages_for(len(log.prompt) + len(output) + 1) - shared for output in log.outputs.values()]
    return ReservedCapacity(shared + sum(own), len(own))
