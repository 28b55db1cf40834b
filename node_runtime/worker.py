"""What the links to the masters ask of a node, whichever engine it has."""

import asyncio
import threading
from typing import Protocol

from common.messages import Load, Order, RoleName
from node_runtime.inbox import Inbox
from node_runtime.outbox import Outbox


class Worker(Protocol):
    """Its methods are called through its inbox."""

    inbox: Inbox
    outbox: Outbox

    @property
    def draining(self) -> threading.Event | asyncio.Event: ...

    @property
    def role_name(self) -> RoleName: ...

    def obey(self, order: Order) -> None: ...

    def forget(self, master: str) -> None:
        """Frees the work of a master whose link is lost."""

    def load_for(self, master: str) -> Load: ...
