"""What a role works with."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TypeAlias

from baton_common.protocol.messages import Handoff, Migrate
from kv_transfer.manifest import KvManifest
from kv_transfer.protocol import ReserveKv, TransferPlan
from kv_transfer.receive.leases import FollowerReceivers, LeaseTable
from kv_transfer.send.outgoing_kv import OutgoingKv
from kv_transfer.send.rank_sender import KvDestination
from kv_transfer.send.sender import KvSender, SendStatus
from model_engine.cache.block_manager import BlockTable
from model_engine.engine import Engine
from model_engine.scheduling.sequence import Sequence
from node_runtime.inbox import Inbox
from node_runtime.link.outbox import Outbox

Notify: TypeAlias = Callable[[SendStatus], None]


@dataclass(frozen=True)
class Workplace:
    engine: Engine
    inbox: Inbox
    outbox: Outbox
    create_sender: Callable[[ReserveKv, OutgoingKv, KvDestination, Notify], KvSender]
    clock: Callable[[], float]
    other_ranks: FollowerReceivers = field(default_factory=FollowerReceivers)

    @cached_property
    def manifest(self) -> KvManifest:
        states = [shard.state for shard in self.engine.shards]
        return KvManifest.of(self.engine.fingerprint, states or [self.engine.pool.stores])

    @cached_property
    def leases(self) -> LeaseTable:
        index, allocate = self.engine.scheduler.blocks.pages.index, self.engine.scheduler.allocate
        return LeaseTable(self.manifest, self.engine.pool, index, allocate, self.outbox.add, self.other_ranks)

    def sender(
        self, plan: TransferPlan, tables: dict[Sequence, BlockTable], way: Handoff | Migrate, notify: Notify
    ) -> KvSender:
        """It owns the tables. `notify` is called on the step loop's thread."""
        first = next(iter(tables))
        token_ids = tuple(first.token_ids[: plan.prefixes[0].length])
        request = ReserveKv(plan, self.manifest, token_ids, first.cache_salt, first.media_items)

        def let_go() -> None:
            for table in tables.values():
                table.release()

        outgoing = OutgoingKv(plan, self.engine.pool, list(tables.values()), let_go)
        return self.create_sender(
            request,
            outgoing,
            KvDestination(way.address, way.timeout_s),
            lambda status: self.inbox.post(partial(notify, status)),
        )
