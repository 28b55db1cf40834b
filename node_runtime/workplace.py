"""What a role works with."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TypeAlias

from common.messages import Handoff, Move
from kv_transfer.cargo import Cargo
from kv_transfer.leases import Leases, OtherRanks
from kv_transfer.manifest import Manifest
from kv_transfer.protocol import Contents, Reserve
from kv_transfer.sender import Milestone, Sender
from kv_transfer.shipment import Destination
from model_engine.cache.block_table import BlockTable
from model_engine.engine import Engine
from model_engine.sequence import Sequence
from node_runtime.inbox import Inbox
from node_runtime.outbox import Outbox

Notify: TypeAlias = Callable[[Milestone], None]


@dataclass(frozen=True)
class Workplace:
    engine: Engine
    inbox: Inbox
    outbox: Outbox
    create_sender: Callable[[Reserve, Cargo, Destination, Notify], Sender]
    clock: Callable[[], float]
    other_ranks: OtherRanks = field(default_factory=OtherRanks)

    @cached_property
    def manifest(self) -> Manifest:
        states = [shard.state for shard in self.engine.shards]
        return Manifest.of(self.engine.fingerprint, states or [self.engine.pool.stores])

    @cached_property
    def leases(self) -> Leases:
        index, allocate = self.engine.scheduler.space.pages.index, self.engine.scheduler.allocate
        return Leases(self.manifest, self.engine.pool, index, allocate, self.outbox.add, self.other_ranks)

    def sender(
        self, contents: Contents, tables: dict[Sequence, BlockTable], way: Handoff | Move, notify: Notify
    ) -> Sender:
        """It owns the tables. `notify` is called on the step loop's thread."""
        first = next(iter(tables))
        token_ids = tuple(first.token_ids[: contents.prefixes[0].length])
        request = Reserve(contents, self.manifest, token_ids, first.cache_salt, first.clips)

        def let_go() -> None:
            for table in tables.values():
                table.release()

        cargo = Cargo(contents, self.engine.pool, list(tables.values()), let_go)
        return self.create_sender(
            request,
            cargo,
            Destination(way.address, way.timeout_s),
            lambda milestone: self.inbox.post(partial(notify, milestone)),
        )
