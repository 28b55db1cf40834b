"""Reads one rank's KV for one transfer out of the pool, in chunks, as it is computed."""

from collections.abc import Callable, Iterator, Sequence

from kv_transfer.manifest import CHUNK_BYTES, KvChannel, KvChunkLayout, chunk_layout
from kv_transfer.protocol import KvTransferContents, TransferReply, kv_segments
from model_engine.cache.device_buffers import KvBuffer
from model_engine.cache.kv_pool import FrozenSlotState, KvStorage
from model_engine.cache.state import BlockSums, PagesAndSlot


def _new_memory(size_bytes: int) -> memoryview:
    return memoryview(bytearray(size_bytes))


class OutgoingKv:
    """The step loop calls `offer` and `release`, while the channels' threads read `chunks`."""

    def __init__(
        self,
        plan: KvTransferContents,
        pool: KvStorage,
        tables: Sequence[PagesAndSlot],
        release_tables: Callable[[], None],
    ) -> None:
        self.plan = plan
        self.tables = tables
        self.length = max(prefix.length for prefix in plan.prefixes)
        self.computed = 0
        self.released = False
        self.pool = pool
        self._release_tables = release_tables
        self._slots: list[FrozenSlotState] = []

    def offer(self, computed: int) -> None:
        """Notes that so many positions are computed. At the last, it copies the slots, which the next step changes."""
        if self.computed < self.length <= computed:
            self._slots = [self.pool.read_slot(table) for table in self.tables]
        self.computed = computed

    def layout(self, channel: KvChannel) -> KvChunkLayout:
        return chunk_layout(channel.parts, tuple(self.pool.stores))

    def chunks(
        self,
        grant: TransferReply,
        channel: KvChannel,
        room: Callable[[int], KvBuffer] = _new_memory,
        chunk_bytes: int = CHUNK_BYTES,
        on_read: Callable[[KvBuffer, BlockSums | None], None] = lambda chunk, sums: None,
    ) -> Iterator[KvBuffer | None]:
        """Yields None while the next chunk is not computed. A chunk read after `release` may be another sequence's."""
        layout = self.layout(channel)
        for index, positions in kv_segments(self.plan, grant, layout):
            if positions is None:
                yield from self._until_computed(self.length)
                self._slots[index].read(layout.recurrent, chunk := room(layout.slot_bytes))
                on_read(chunk, None)
                yield chunk
            while positions:
                yield from self._until_computed(positions.start + 1)
                run = layout.next_chunk(positions[: self.computed - positions.start], chunk_bytes)
                chunk = room(len(run) * layout.position_bytes)
                on_read(chunk, self.pool.read_positions(layout.paged, self.tables[index], run, chunk))
                yield chunk
                positions = positions[len(run) :]
        # Wait even if the receiver has it all cached: the commit ends the sender's work, which owes a token first.
        yield from self._until_computed(self.length)

    def release(self) -> None:
        self.released = True
        self._release_tables()

    def _until_computed(self, length: int) -> Iterator[None]:
        while self.computed < length:
            yield None
