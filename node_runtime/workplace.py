"""What a role works with."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeAlias

from common.messages import Address, Handoff, Move
from kv_transfer.cargo import Cargo
from kv_transfer.leases import Leases
from kv_transfer.manifest import Manifest
from kv_transfer.protocol import Contents, Reserve
from kv_transfer.sender import Milestone, Sender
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
    create_sender: Callable[[Cargo, Address, float, Notify], Sender]
    clock: Callable[[], float]

    @cached_property
    def manifest(self) -> Manifest:
        return Manifest(self.engine.fingerprint, tuple(self.engine.pool.stores))

    @cached_property
    def leases(self) -> Leases:
        scheduler = self.engine.scheduler
        return Leases(self.manifest, self.engine.pool, scheduler.space.pages.index, scheduler.allocate, self.outbox.add)

    def sender(
        self, contents: Contents, tables: dict[Sequence, BlockTable], way: Handoff | Move, notify: Notify
    ) -> Sender:
        """It owns the tables. `notify` is called on the step loop's thread."""
        first = next(iter(tables))
        token_ids = tuple(first.token_ids[: contents.prefixes[0].length])
        request = Reserve(contents, self.manifest, token_ids, first.cache_salt, first.clips)
        cargo = Cargo(request, self.engine.pool, list(tables.values()))
        return self.create_sender(
            cargo, way.address, way.timeout_s, lambda milestone: self.inbox.post(partial(notify, milestone))
        )
