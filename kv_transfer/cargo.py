"""One rank's KV in one transfer, and the order in which it travels. Both ends of a lane follow `stretches`."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from kv_transfer.manifest import Form, Lane, form_of
from kv_transfer.protocol import Contents, Verdict
from model_engine.cache.pool import Pool, SlotCopy
from model_engine.cache.state import Table


class Stretch(NamedTuple):
    table: int  # that of the prefix with this index
    positions: range | None  # None is the slot


def stretches(contents: Contents, grant: Verdict, form: Form) -> Iterator[Stretch]:
    for index, prefix in enumerate(contents.prefixes):
        positions = range(grant.shared_tokens if index else grant.held_tokens, prefix.length)
        if positions and form.position_bytes:
            yield Stretch(index, positions)
        if form.slot_bytes:
            yield Stretch(index, None)


def _new_memory(size_bytes: int) -> memoryview:
    return memoryview(bytearray(size_bytes))


class Cargo:
    """The step loop offers and releases it, while other threads read its chunks."""

    def __init__(self, contents: Contents, pool: Pool, tables: Sequence[Table], let_go: Callable[[], None]) -> None:
        self.contents = contents
        self.tables = tables
        self.length = max(prefix.length for prefix in contents.prefixes)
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

    def form(self, lane: Lane) -> Form:
        return form_of(lane.parts, tuple(self._pool.stores))

    def chunks(
        self, grant: Verdict, lane: Lane, room: Callable[[int], memoryview] = _new_memory
    ) -> Iterator[memoryview | None]:
        """None stands for a chunk that is not computed yet. One that is read after the release may be anyone's."""
        form = self.form(lane)
        for index, positions in stretches(self.contents, grant, form):
            if positions is None:
                yield from self._until_computed(self.length)
                self._slots[index].read(form.slotted, chunk := room(form.slot_bytes))
                yield chunk
            while positions:
                yield from self._until_computed(positions.start + 1)
                run = form.next_chunk(positions[: self.computed - positions.start])
                chunk = room(len(run) * form.position_bytes)
                self._pool.read_positions(form.paged, self.tables[index], run, chunk)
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
