"""What a master and the `baton serve` that started it say to each other, one message to a datagram.

The master sends a `NodeListMessage` whenever its nodes change, and passes each `ResizeMessage` on. The launcher
answers with a `ResizeResult`. The socket outlives a master, so a ticket tells which request an answer belongs to.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

from baton_common.protocol.codec import MessageCodec
from baton_common.protocol.messages import RoleName

MAX_DATAGRAM_BYTES = 1 << 20
MAX_NODES = 1024  # of one role

RoleCounts: TypeAlias = dict[RoleName, int]


@dataclass(frozen=True)
class ListedNode:
    id: str
    role: RoleName
    host: str
    pid: int
    draining: bool
    is_needed: bool = False  # it is the last with old weights, on which requests have yet to finish


@dataclass(frozen=True)
class NodeListMessage:
    nodes: tuple[ListedNode, ...]


@dataclass(frozen=True)
class NewWeights:
    model: str
    revision: str | None


@dataclass(frozen=True)
class ResizeMessage:
    request_id: str
    counts: RoleCounts  # a role that is missing keeps its count
    weights: NewWeights | None = None  # for a rolling update


@dataclass(frozen=True)
class ResizeResult:
    request_id: str
    counts: RoleCounts
    error: str | None = None  # why the counts are not the requested ones


@dataclass(frozen=True)
class RetireModelMessage:
    """The model has been drained, so its nodes are not to be started again."""

    added_name: str | None  # None for the master's own


LauncherMessage: TypeAlias = NodeListMessage | ResizeMessage | RetireModelMessage
TO_LAUNCHER = MessageCodec[LauncherMessage](LauncherMessage)
TO_MASTER = MessageCodec[ResizeResult](ResizeResult)


def describe_counts(counts: Mapping[RoleName, int]) -> str:
    parts = [f"{count} {role}" for role, count in counts.items() if count]
    listed = " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]])) or "no"
    return f"{listed} node{'s' * (sum(counts.values()) != 1)}"
