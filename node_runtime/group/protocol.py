"""What a leader and a follower say to each other."""

import socket
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import Field

from baton_common.net import sockets
from baton_common.protocol.codec import MessageCodec, ProtocolError
from baton_common.protocol.messages import MAX_MESSAGE_BYTES, Address, RankTimeTotals
from kv_transfer.protocol import KvTransferContents, TransferReply
from kv_transfer.receive.rank_receiver import KvReceiveProgress
from kv_transfer.send.rank_sender import KvDestination
from kv_transfer.tiers.rank_tiers import KvEntry
from model_engine.backends.batch import SequenceInputs
from model_engine.cache.state import PagesAndSlot
from model_engine.execution.model_shard import ShardInfo
from model_engine.execution.pool_sizing import KvPoolSize

KIND = b"G"  # of the link, for `baton_common.net.sockets`
_SILENT_S = 10  # after about twice this, a host that answers nothing at all counts as gone


@dataclass(frozen=True, slots=True)
class BlockTableMessage:
    pages: list[int]
    window_pages: list[int]
    slot: int

    @classmethod
    def of(cls, table: PagesAndSlot) -> Self:
        return cls(table.pages, table.window_pages, table.slot)


@dataclass(frozen=True, slots=True)
class ScheduledChunkMessage:
    table: BlockTableMessage
    start: int
    token_ids: list[int]
    inputs: SequenceInputs


# Commands for the engine. `model_engine.parallel.followers` says what they mean.


@dataclass(frozen=True, slots=True)
class AllocateKvPoolCommand:
    size: KvPoolSize
    kind: Literal["allocate"] = "allocate"


@dataclass(frozen=True, slots=True)
class BeginStepCommand:
    chunks: list[ScheduledChunkMessage]
    kind: Literal["begin"] = "begin"


@dataclass(frozen=True, slots=True)
class FinishStepCommand:
    kind: Literal["finish"] = "finish"


@dataclass(frozen=True, slots=True)
class ComputeLogitsCommand:
    rows: list[int]
    kind: Literal["logits"] = "logits"


@dataclass(frozen=True, slots=True)
class CopyStateCommand:
    source: BlockTableMessage
    target: BlockTableMessage
    positions: tuple[int, int]
    kind: Literal["copy"] = "copy"


# Commands about incoming and outgoing KV.


@dataclass(frozen=True, slots=True)
class RankExpectKv:
    plan: KvTransferContents
    grant: TransferReply
    tables: list[BlockTableMessage]
    kind: Literal["expect"] = "expect"


@dataclass(frozen=True, slots=True)
class ForgetLeaseCommand:
    lease: str
    kind: Literal["forget"] = "forget"


@dataclass(frozen=True, slots=True)
class OpenTransferCommand:
    transfer: int
    plan: KvTransferContents
    kind: Literal["hold"] = "hold"


@dataclass(frozen=True, slots=True)
class RankKvComputed:
    transfer: int
    computed: int
    tables: list[BlockTableMessage]  # which may have taken pages from the cache since the last
    kind: Literal["offer"] = "offer"


@dataclass(frozen=True, slots=True)
class RankSendKv:
    transfer: int
    grant: TransferReply
    destination: KvDestination
    kind: Literal["send"] = "send"


@dataclass(frozen=True, slots=True)
class CloseTransferCommand:
    transfer: int
    kind: Literal["release"] = "release"


# Commands about the KV tiers. `kv_transfer.tiers.rank_tiers` says what they mean.


@dataclass(frozen=True, slots=True)
class OpenTiersCommand:
    key: str
    pool_pages: int
    kind: Literal["open_tiers"] = "open_tiers"


@dataclass(frozen=True, slots=True)
class SaveEntriesCommand:
    entries: list[KvEntry]
    kind: Literal["save"] = "save"


@dataclass(frozen=True, slots=True)
class CancelSaveCommand:
    name: str
    kind: Literal["cancel_save"] = "cancel_save"


@dataclass(frozen=True, slots=True)
class LoadEntriesCommand:
    number: int
    entries: list[KvEntry]
    kind: Literal["load"] = "load"


@dataclass(frozen=True, slots=True)
class CancelLoadCommand:
    number: int
    kind: Literal["cancel_load"] = "cancel_load"


# From a follower.


@dataclass(frozen=True, slots=True)
class RankHello:
    rank: int
    host: str
    pid: int
    kv_address: Address
    flags: dict[str, int | None]  # those that all ranks must share
    kind: Literal["hello"] = "hello"


@dataclass(frozen=True, slots=True)
class ShardLoaded:
    info: ShardInfo
    kind: Literal["loaded"] = "loaded"


@dataclass(frozen=True, slots=True)
class RankStepReport:
    time: RankTimeTotals
    computed: bool = False  # this rank has finished a batch
    kind: Literal["progress"] = "progress"


@dataclass(frozen=True, slots=True)
class RankKvReceived:
    progress: KvReceiveProgress
    kind: Literal["received"] = "received"


@dataclass(frozen=True, slots=True)
class RankKvSent:
    transfer: int
    channel: int
    checksum: str | None
    trouble: str = ""
    kind: Literal["sent"] = "sent"


@dataclass(frozen=True, slots=True)
class RankEntriesLoaded:
    number: int
    count: int
    kind: Literal["entries_loaded"] = "entries_loaded"


@dataclass(frozen=True, slots=True)
class FollowerWantsDrain:
    """The follower has got SIGTERM, so the node should drain."""

    kind: Literal["leaving"] = "leaving"


# Both ways.


@dataclass(frozen=True, slots=True)
class RankBarrierMessage:
    """A follower sends it back once it has carried out all earlier commands."""

    kind: Literal["barrier"] = "barrier"


@dataclass(frozen=True, slots=True)
class RankShutdown:
    trouble: str | None = None  # one sentence
    kind: Literal["end"] = "end"


StepCommand: TypeAlias = BeginStepCommand | FinishStepCommand | ComputeLogitsCommand | CopyStateCommand
KvCommand: TypeAlias = (
    RankExpectKv | ForgetLeaseCommand | OpenTransferCommand | RankKvComputed | RankSendKv | CloseTransferCommand
)
TierCommand: TypeAlias = (
    OpenTiersCommand | SaveEntriesCommand | CancelSaveCommand | LoadEntriesCommand | CancelLoadCommand
)
Message: TypeAlias = (
    AllocateKvPoolCommand
    | StepCommand
    | KvCommand
    | TierCommand
    | RankHello
    | ShardLoaded
    | RankStepReport
    | RankKvReceived
    | RankKvSent
    | RankEntriesLoaded
    | FollowerWantsDrain
    | RankBarrierMessage
    | RankShutdown
)
MESSAGE = MessageCodec[Message](Annotated[Message, Field(discriminator="kind")])


@dataclass
class RankLink:
    """Any thread may send. A failed send is silent, since whoever reads the link notices its end."""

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
