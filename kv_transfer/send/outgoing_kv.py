"""One rank's KV in one transfer, and the order in which it travels. Both ends of a lane follow `kv_segments`."""

from collections.abc import Callable, Iterator, Sequence

from kv_transfer.manifest import ChunkLayout, KvChannel, chunk_layout
from kv_transfer.protocol import TransferPlan, TransferReply, kv_segments
from model_engine.cache.kv_pool import KvPool, SlotCopy
from model_engine.cache.state import PagesAndSlot


def _new_memory(size_bytes: int) -> memoryview:
    return memoryview(bytearray(size_bytes))


class OutgoingKv:
    """The step loop offers and releases it, while other threads read its chunks."""

    def __init__(
        self, plan: TransferPlan, pool: KvPool, tables: Sequence[PagesAndSlot], let_go: Callable[[], None]
    ) -> None:
        self.plan = plan
        self.tables = tables
        self.length = max(prefix.length for prefix in plan.prefixes)
        self.computed = 0
        self.released = False
        self._pool = pool
        self._let_go = let_go  # of the tables
        self._slots: list[SlotCopy] = []

    def offer(self, computed: int) -> None:
        """That many positions are finished. With the last, the slots are copied, since the next step changes them."""
        if self.computed < self.length <= computed:
            self._slots = [self._pool.read_slot(table) for table in self.tables]
        self.computed = computed

    def layout(self, channel: KvChannel) -> ChunkLayout:
        return chunk_layout(channel.parts, tuple(self._pool.stores))

    def chunks(
        self, grant: TransferReply, channel: KvChannel, room: Callable[[int], memoryview] = _new_memory
    ) -> Iterator[memoryview | None]:
        """None stands for a chunk that is not computed yet. One that is read after the release may be anyone's."""
        layout = self.layout(channel)
        for index, positions in kv_segments(self.plan, grant, layout):
            if positions is None:
                yield from self._until_computed(self.length)
                self._slots[index].read(layout.recurrent, chunk := room(layout.slot_bytes))
                yield chunk
            while positions:
                yield from self._until_computed(positions.start + 1)
                run = layout.next_chunk(positions[: self.computed - positions.start])
                chunk = room(len(run) * layout.position_bytes)
                self._pool.read_positions(layout.paged, self.tables[index], run, chunk)
                yield chunk
                positions = positions[len(run) :]
        # If the receiver has it all, a commit must still not end the sender's work.
        yield from self._until_computed(self.length)

    def release(self) -> None:
        self.released = True
        self._let_go()

    def _until_computed(self, length: int) -> Iterator[None]:
        while self.computed < length:
            yield None
