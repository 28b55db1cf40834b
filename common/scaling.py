"""What a master and the `baton serve` that started it say to each other, one message to a datagram.

The master sends a `Roster` whenever its nodes change, and passes each `Resize` on. The launcher answers that with an
`Outcome`. The socket outlives a master, so a ticket tells an answer from one that was meant for the last master.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

from common.messages import RoleName
from common.wire import Codec

MAX_DATAGRAM_BYTES = 1 << 20
MAX_NODES = 1024  # of one role

Counts: TypeAlias = dict[RoleName, int]


@dataclass(frozen=True)
class Joined:
    id: str
    role: RoleName
    host: str
    pid: int
    draining: bool


@dataclass(frozen=True)
class Roster:
    nodes: tuple[Joined, ...]


@dataclass(frozen=True)
class Resize:
    ticket: str
    counts: Counts  # a role that is missing keeps its count


@dataclass(frozen=True)
class Outcome:
    ticket: str
    counts: Counts
    obstacle: str | None = None  # why they are not those that were asked for


TO_LAUNCHER = Codec[Roster | Resize](Roster | Resize)
TO_MASTER = Codec[Outcome](Outcome)


def describe_counts(counts: Mapping[RoleName, int]) -> str:
    parts = [f"{count} {role}" for role, count in counts.items() if count]
    listed = " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]])) or "no"
    return f"{listed} node{'s' * (sum(counts.values()) != 1)}"
