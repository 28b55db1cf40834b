"""A node as the launcher wants it, and what it asks of the hosts that run it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from baton.launcher.children import ChildExit, ChildSpec
from baton_common.errors import SetupError
from baton_common.protocol.messages import RoleName
from baton_common.settings import NodeSettings

# The command for a node of that role, with these settings and any further flags.
NodeCommand: TypeAlias = Callable[[RoleName, NodeSettings, Sequence[str]], ChildSpec]


class NoCapacity(SetupError):
    """The hosts cannot take the nodes now. They may later."""


@dataclass(frozen=True, eq=False)
class Replica:
    """It outlasts its nodes, and keeps the role that it began with whatever they switch to."""

    role: RoleName
    settings: NodeSettings  # with its own layout and devices, and the shares of memory still undivided
    device_turns: tuple[int, ...] = ()  # which of --devices each rank was dealt

    @property
    def devices(self) -> list[str]:
        """One for each rank."""
        return (
            self.settings.devices.split(",") if self.settings.devices else [self.settings.device] * self.settings.ranks
        )


class RunningNode(Protocol):
    """A node, from its start until it is closed."""

    def fileno(self) -> int:
        """Readable once the node has ended."""

    def has_process(self, host: str, pid: int) -> bool: ...

    def terminate(self) -> None:
        """Lets it drain."""

    def kill(self) -> None: ...

    def wait(self) -> ChildExit: ...

    def close(self) -> None:
        """Ends it, and gives back what it had."""


class Hosts(Protocol):
    def require_room(self, arriving: Sequence[Replica], leaving: Sequence[Replica]) -> None:
        """Raises unless the ones could start once the others have gone."""

    def start(self, arriving: Sequence[Replica], replicas: Sequence[Replica]) -> list[RunningNode]:
        """Starts all, or none and raises. `replicas` is the whole cluster, with these."""
