"""Writes incoming chunks of KV into one rank's pool.

The connections' threads do that, so a transfer does not wait for the node's steps. Each chunk names its lease, and a
lease that has ended takes no more. So a late chunk never lands in pages that have gone to another sequence.
"""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

from baton_common.protocol.messages import Transport
from kv_transfer.checksum import ChannelChecksum
from kv_transfer.manifest import KvChunkLayout, chunk_layout
from kv_transfer.protocol import KvSegment, KvTransferContents, TransferReply, kv_segments
from model_engine.cache.device_buffers import KvBuffer
from model_engine.cache.kv_pool import KvStorage
from model_engine.cache.state import PagesAndSlot


@dataclass(frozen=True, slots=True)
class KvReceiveProgress:
    lease: str
    channel: int
    size_bytes: int
    transport: Transport | None
    checksum: str | None  # set once everything has arrived


@dataclass
class _IncomingChannel:
    layout: KvChunkLayout
    tables: Sequence[PagesAndSlot]
    awaited: deque[KvSegment]
    lock: AbstractContextManager[object]
    size_bytes: int = 0
    checksum: ChannelChecksum = field(default_factory=ChannelChecksum)

    def write(self, pool: KvStorage, chunk: KvBuffer, transport: Transport) -> bool:
        """A chunk of the wrong size is dropped, and the commit then fails."""
        if not self.awaited:
            return False
        layout, (index, positions) = self.layout, self.awaited[0]
        count, rest = divmod(len(chunk), layout.position_bytes or 1)
        if positions is None and len(chunk) == layout.slot_bytes:
            pool.write_slot(layout.recurrent, self.tables[index], chunk)
            sums = None
        elif positions is not None and 0 < count <= len(positions) and not rest:
            sums = pool.write_positions(layout.paged, self.tables[index], positions[:count], chunk)
        else:
            return False
        self.awaited.popleft()
        if positions and positions[count:]:
            self.awaited.appendleft(KvSegment(index, positions[count:]))
        self.size_bytes += len(chunk)
        self.checksum.add(transport, chunk, sums)  # after the copy, so that a change before or during it shows
        return True

    def progress(self, lease_id: str, channel: int, transport: Transport | None) -> KvReceiveProgress:
        checksum = None if self.awaited else self.checksum.hexdigest()
        return KvReceiveProgress(lease_id, channel, self.size_bytes, transport, checksum)


class RankKvReceiver:
    """Only `write` may be called outside the step loop, and whoever does that must set `new_lock`."""

    def __init__(self, pool: KvStorage, rank: int, report: Callable[[KvReceiveProgress], None]) -> None:
        self.max_chunk_bytes = KvChunkLayout(pool.stores).max_chunk_bytes
        self.pool, self.report = pool, report
        self.new_lock: Callable[[], AbstractContextManager[object]] = nullcontext  # a simulation has no threads
        self._rank = rank
        self._by_lease: dict[str, dict[int, _IncomingChannel]] = {}

    def expect(self, plan: KvTransferContents, grant: TransferReply, tables: Sequence[PagesAndSlot]) -> None:
        lock = self.new_lock()  # one for all channels, since to write some heads of a slot rewrites the others
        channels = self._by_lease[grant.lease] = {}
        for number, channel in enumerate(grant.channels):
            if channel.target == self._rank:
                layout = chunk_layout(channel.parts, tuple(self.pool.stores))
                awaited = deque(kv_segments(plan, grant, layout))
                channels[number] = _IncomingChannel(layout, tables, awaited, lock)
                if not channels[number].awaited:
                    self.report(channels[number].progress(grant.lease, number, None))

    def forget(self, lease_id: str) -> None:
        """Waits for a chunk that is being written."""
        for incoming in self._by_lease.pop(lease_id).values():
            with incoming.lock:
                incoming.awaited.clear()

    def write(self, lease_id: str, channel: int, chunk: KvBuffer, transport: Transport) -> KvReceiveProgress | None:
        """Writes the channel's next chunk, and returns what the step loop must `report`."""
        if (incoming := self._by_lease.get(lease_id, {}).get(channel)) is None:
            return None
        with incoming.lock:
            return (
                incoming.progress(lease_id, channel, transport) if incoming.write(self.pool, chunk, transport) else None
            )
