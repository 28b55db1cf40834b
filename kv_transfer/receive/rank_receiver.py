"""Writes incoming chunks of KV into one rank's pool.

Each chunk names its lease, and a lease that has ended takes no more. So a late chunk never lands in pages that have
gone to another sequence.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import xxhash

from baton_common.protocol.messages import Transport
from kv_transfer.manifest import KvChunkLayout, chunk_layout
from kv_transfer.protocol import KvSegment, KvTransferContents, TransferReply, kv_segments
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
    size_bytes: int = 0
    checksum: xxhash.xxh3_128 = field(default_factory=xxhash.xxh3_128)


class RankKvReceiver:
    def __init__(self, pool: KvStorage, rank: int, report: Callable[[KvReceiveProgress], None]) -> None:
        self.max_chunk_bytes = KvChunkLayout(pool.stores).max_chunk_bytes
        self._pool = pool
        self._rank = rank
        self._report = report
        self._by_lease: dict[str, dict[int, _IncomingChannel]] = {}

    def expect(self, plan: KvTransferContents, grant: TransferReply, tables: Sequence[PagesAndSlot]) -> None:
        rank_receiver = self._by_lease[grant.lease] = {}
        for number, channel in enumerate(grant.channels):
            if channel.target == self._rank:
                layout = chunk_layout(channel.parts, tuple(self._pool.stores))
                rank_receiver[number] = _IncomingChannel(layout, tables, deque(kv_segments(plan, grant, layout)))
                if not rank_receiver[number].awaited:
                    self._report_progress(grant.lease, number, None)

    def forget(self, lease_id: str) -> None:
        del self._by_lease[lease_id]

    def write(self, lease_id: str, channel: int, chunk: memoryview, transport: Transport) -> None:
        """Writes the channel's next chunk. One of the wrong size is dropped, and the commit then fails."""
        if (incoming := self._by_lease.get(lease_id, {}).get(channel)) is None or not incoming.awaited:
            return
        layout, (index, positions) = incoming.layout, incoming.awaited[0]
        count, rest = divmod(len(chunk), layout.position_bytes or 1)
        if positions is None and len(chunk) == layout.slot_bytes:
            self._pool.write_slot(layout.recurrent, incoming.tables[index], chunk)
        elif positions is not None and 0 < count <= len(positions) and not rest:
            self._pool.write_positions(layout.paged, incoming.tables[index], positions[:count], chunk)
        else:
            return
        incoming.awaited.popleft()
        if positions and positions[count:]:
            incoming.awaited.appendleft(KvSegment(index, positions[count:]))
        incoming.size_bytes += len(chunk)
        incoming.checksum.update(chunk)  # after the copy, so that a change before or during it shows
        self._report_progress(lease_id, channel, transport)

    def _report_progress(self, lease_id: str, channel: int, transport: Transport | None) -> None:
        incoming = self._by_lease[lease_id][channel]
        checksum = None if incoming.awaited else incoming.checksum.hexdigest()
        self._report(KvReceiveProgress(lease_id, channel, incoming.size_bytes, transport, checksum))
