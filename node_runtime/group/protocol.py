"""What a leader and a follower say to each other."""

import socket
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import Field

from common import sockets
from common.messages import MAX_MESSAGE_BYTES, Address, RankTime
from common.wire import Codec, ProtocolError
from kv_transfer.inflows import Receipt
from kv_transfer.protocol import Contents, Verdict
from kv_transfer.shipment import Destination
from model_engine.cache.state import Table
from model_engine.shard import Summary
from model_engine.sizing import PoolSize

KIND = b"G"  # of the link, for `common.sockets`
_SILENT_S = 10  # after about twice this, a host that answers nothing at all counts as gone


@dataclass(frozen=True, slots=True)
class TableCopy:
    pages: list[int]
    slot: int

    @classmethod
    def of(cls, table: Table) -> Self:
        return cls(table.pages, table.slot)


@dataclass(frozen=True, slots=True)
class SpanCopy:
    table: TableCopy
    start: int
    token_ids: list[int]


# Orders for the engine. `model_engine.parallel.followers` says what they mean.


@dataclass(frozen=True, slots=True)
class Allocate:
    size: PoolSize
    kind: Literal["allocate"] = "allocate"


@dataclass(frozen=True, slots=True)
class Begin:
    spans: list[SpanCopy]
    kind: Literal["begin"] = "begin"


@dataclass(frozen=True, slots=True)
class Finish:
    kind: Literal["finish"] = "finish"


@dataclass(frozen=True, slots=True)
class Logits:
    rows: list[int]
    kind: Literal["logits"] = "logits"


@dataclass(frozen=True, slots=True)
class Copy:
    source: TableCopy
    target: TableCopy
    positions: tuple[int, int]
    kind: Literal["copy"] = "copy"


# Orders about KV that comes, and KV that goes.


@dataclass(frozen=True, slots=True)
class Expect:
    contents: Contents
    grant: Verdict
    tables: list[TableCopy]
    kind: Literal["expect"] = "expect"


@dataclass(frozen=True, slots=True)
class Forget:
    lease: str
    kind: Literal["forget"] = "forget"


@dataclass(frozen=True, slots=True)
class Hold:
    transfer: int
    contents: Contents
    kind: Literal["hold"] = "hold"


@dataclass(frozen=True, slots=True)
class Offer:
    transfer: int
    computed: int
    tables: list[TableCopy]  # which may have taken pages from the cache since the last
    kind: Literal["offer"] = "offer"


@dataclass(frozen=True, slots=True)
class Ship:
    transfer: int
    grant: Verdict
    destination: Destination
    kind: Literal["ship"] = "ship"


@dataclass(frozen=True, slots=True)
class Release:
    transfer: int
    kind: Literal["release"] = "release"


# From a follower.


@dataclass(frozen=True, slots=True)
class Hello:
    rank: int
    host: str
    pid: int
    kv_address: Address
    flags: dict[str, int | None]  # those that all ranks must share
    kind: Literal["hello"] = "hello"


@dataclass(frozen=True, slots=True)
class Loaded:
    summary: Summary
    kind: Literal["loaded"] = "loaded"


@dataclass(frozen=True, slots=True)
class Progress:
    time: RankTime
    computed: bool = False  # a step has left it
    kind: Literal["progress"] = "progress"


@dataclass(frozen=True, slots=True)
class Received:
    receipt: Receipt
    kind: Literal["received"] = "received"


@dataclass(frozen=True, slots=True)
class Shipped:
    transfer: int
    lane: int
    checksum: str | None
    trouble: str = ""
    kind: Literal["shipped"] = "shipped"


@dataclass(frozen=True, slots=True)
class Leaving:
    """It was told to stop, so the node should drain."""

    kind: Literal["leaving"] = "leaving"


# Both ways.


@dataclass(frozen=True, slots=True)
class Echo:
    """A follower returns it once it has obeyed all earlier orders."""

    kind: Literal["echo"] = "echo"


@dataclass(frozen=True, slots=True)
class End:
    trouble: str | None = None  # one sentence
    kind: Literal["end"] = "end"


StepOrder: TypeAlias = Begin | Finish | Logits | Copy
KvOrder: TypeAlias = Expect | Forget | Hold | Offer | Ship | Release
Message: TypeAlias = (
    Allocate | StepOrder | KvOrder | Hello | Loaded | Progress | Received | Shipped | Leaving | Echo | End
)
MESSAGE = Codec[Message](Annotated[Message, Field(discriminator="kind")])


@dataclass
class Link:
    """Any thread may send. That fails silently, since whoever reads the link notices its end."""

    connection: socket.socket
    lock: Any = field(default_factory=threading.RLock)

    def __post_init__(self) -> None:
        self.connection.settimeout(None)
        for name, value in ("TCP_KEEPIDLE", _SILENT_S), ("TCP_KEEPINTVL", 2), ("TCP_USER_TIMEOUT", 2000 * _SILENT_S):
            with suppress(AttributeError):
                self.connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def send(self, message: Message | bytes) -> None:
        with self.lock, suppress(OSError):
            sockets.send_frame(self.connection, message if isinstance(message, bytes) else MESSAGE.encode(message))

    def __iter__(self) -> Iterator[Message]:
        with suppress(EOFError, OSError, ProtocolError):
            while True:
                yield MESSAGE.decode(sockets.receive_frame(self.connection, MAX_MESSAGE_BYTES))
