"""Replicas, which are the nodes that the launcher keeps running, and the interface of the hosts that run them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from baton.launcher.children import ChildExit, ChildSpec
from baton_common.errors import SetupError
from baton_common.protocol.messages import RoleName
from baton_common.settings import NodeSettings

# Builds the command for a node from its role, its settings and any further flags.
NodeCommand: TypeAlias = Callable[[RoleName, NodeSettings, Sequence[str]], ChildSpec]


class NoHostCapacity(SetupError):
    """The hosts cannot take the nodes now. They may later."""


@dataclass(frozen=True, eq=False)
class SupervisedNode:
    """A node that should exist. It outlives restarts, and keeps its first role even if its node switches role."""

    role: RoleName
    settings: NodeSettings  # with this node's TP, PP, devices and NUMA domains; memory is divided only when it starts
    device_indices: tuple[int, ...] = ()  # for each rank, an index into --devices

    @property
    def devices(self) -> list[str]:
        """The device of each rank."""
        settings = self.settings
        return settings.devices.split(",") if settings.devices else [settings.device] * settings.ranks


@dataclass(frozen=True, eq=False, kw_only=True)
class AddedModelNode(SupervisedNode):
    """The node of an --add-model. Its flags reach it unread, so `settings` are only the defaults."""

    name: str
    source: str
    flags: tuple[str, ...]


class NodeProcessHandle(Protocol):
    """The process or Ray actors of one node, from its start until it is closed."""

    def fileno(self) -> int:
        """A descriptor that becomes readable once the node has exited."""

    def has_process(self, host: str, pid: int) -> bool: ...

    def terminate(self) -> None:
        """Asks the node to drain and exit."""

    def kill(self) -> None: ...

    def wait(self) -> ChildExit: ...

    def close(self) -> None:
        """Kills the node, and releases its resources."""


class HostProvider(Protocol):
    def require_capacity(self, starting: Sequence[SupervisedNode], stopping: Sequence[SupervisedNode]) -> None:
        """Raises `NoHostCapacity` unless `starting` could start once `stopping` have gone."""

    def start(self, starting: Sequence[SupervisedNode], replicas: Sequence[SupervisedNode]) -> list[NodeProcessHandle]:
        """Starts all of `starting`, or raises and starts none. `replicas` is the whole cluster, including them."""
