"""What the links to the masters ask of a node, whichever engine it has."""

import asyncio
import threading
from typing import Protocol

from baton_common.protocol.messages import Command, NodeLoad, RoleName
from node_runtime.inbox import StepLoopInbox
from node_runtime.link.outbox import ReportOutbox


class MasterLinkHandler(Protocol):
    """The links call its methods through its inbox, and so on the node's own thread."""

    inbox: StepLoopInbox
    outbox: ReportOutbox

    @property
    def draining(self) -> threading.Event | asyncio.Event: ...

    @property
    def role_name(self) -> RoleName: ...

    def handle(self, command: Command) -> None: ...

    def forget(self, master: str) -> None:
        """Frees the work of a master whose link is lost."""

    def load_for(self, master: str) -> NodeLoad: ...
