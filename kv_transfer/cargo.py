"""The KV of one transfer, and the order in which it travels. Both ends follow `stretches`."""

from collections.abc import Iterator
from typing import NamedTuple

from kv_transfer.protocol import Reserve, Verdict
from model_engine.cache.block_table import BlockTable
from model_engine.cache.pool import Pool


class Stretch(NamedTuple):
    table: BlockTable
    positions: range | None  # None is the slot


def stretches(request: Reserve, tables: list[BlockTable], grant: Verdict) -> Iterator[Stretch]:
    for index, (prefix, table) in enumerate(zip(request.contents.prefixes, tables, strict=True)):
        if positions := range(grant.shared_tokens if index else grant.held_tokens, prefix.length):
            yield Stretch(table, positions)
        if request.manifest.slot_bytes:
            yield Stretch(table, None)


class Cargo:
    """The sender's hold on that KV. The step loop offers and releases it, while another thread reads its chunks."""

    def __init__(self, request: Reserve, pool: Pool, tables: list[BlockTable]) -> None:
        self.request = request
        self.length = max(prefix.length for prefix in request.contents.prefixes)
        self.released = False
        self._pool = pool
        self._tables = tables
        self._slots: dict[BlockTable, memoryview] = {}
        self._computed = 0

    def offer(self, computed: int) -> None:
        """That many positions are finished. With the last, the slots are copied, since the next step changes them."""
        if self._computed < self.length <= computed and self.request.manifest.slot_bytes:
            self._slots = {table: self._pool.read_slot(table) for table in self._tables}
        self._computed = computed

    def chunks(self, grant: Verdict) -> Iterator[memoryview | None]:
        """None stands for a chunk that is not computed yet. One that is read after the release may be anyone's."""
        for table, positions in stretches(self.request, self._tables, grant):
            if positions is None:
                yield from self._until_computed()
                yield self._slots[table]
            while positions:
                stop = min(positions[: self.request.manifest.chunk_positions].stop, self._computed)
                yield self._pool.read_positions(table, positions.start, stop) if stop > positions.start else None
                positions = range(max(stop, positions.start), positions.stop)
        yield from self._until_computed()  # if the receiver has it all, a commit must still not end the sender's work

    def release(self) -> None:
        self.released = True
        for table in self._tables:
            table.release()

    def _until_computed(self) -> Iterator[None]:
        while self._computed < self.length:
            yield None
