"""What a role works with."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from common.messages import Address, Handoff, Move
from kv_transfer.cargo import Cargo
from kv_transfer.manifest import Manifest
from kv_transfer.protocol import Contents, Reserve
from kv_transfer.sender import Milestone, Sender
from model_engine.cache.block_table import BlockTable
from model_engine.engine import Engine
from node_runtime.inbox import Inbox
from node_runtime.outbox import Outbox

Notify: TypeAlias = Callable[[Milestone], None]


@dataclass(frozen=True)
class Workplace:
    engine: Engine
    inbox: Inbox
    outbox: Outbox
    create_sender: Callable[[Cargo, Address, float, Notify], Sender]

    @property
    def manifest(self) -> Manifest:
        return Manifest(self.engine.fingerprint, tuple(self.engine.pool.stores))

    def sender(self, contents: Contents, tables: list[BlockTable], way: Handoff | Move, notify: Notify) -> Sender:
        """It owns the tables. `notify` is called on the step loop's thread."""
        cargo = Cargo(Reserve(contents, self.manifest), self.engine.pool, tables)
        return self.create_sender(
            cargo, way.address, way.timeout_s, lambda milestone: self.inbox.post(partial(notify, milestone))
        )
