"""The lanes that end at one rank. A chunk names its lease, and one that has ended takes no more, so a late chunk
never lands in pages that have gone to someone else."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import xxhash

from common.messages import Transport
from kv_transfer.cargo import Stretch, stretches
from kv_transfer.manifest import Form, form_of
from kv_transfer.protocol import Contents, Verdict
from model_engine.cache.pool import Pool
from model_engine.cache.state import Table


@dataclass(frozen=True, slots=True)
class Receipt:
    """How far a lane has got."""

    lease: str
    lane: int
    size_bytes: int
    transport: Transport | None
    checksum: str | None  # once it is whole


@dataclass
class _Inflow:
    form: Form
    tables: Sequence[Table]
    awaited: deque[Stretch]
    size_bytes: int = 0
    checksum: xxhash.xxh3_128 = field(default_factory=xxhash.xxh3_128)


class Inflows:
    def __init__(self, pool: Pool, rank: int, report: Callable[[Receipt], None]) -> None:
        self.max_chunk_bytes = Form(pool.stores).max_chunk_bytes
        self._pool = pool
        self._rank = rank
        self._report = report
        self._by_lease: dict[str, dict[int, _Inflow]] = {}

    def expect(self, contents: Contents, grant: Verdict, tables: Sequence[Table]) -> None:
        inflows = self._by_lease[grant.lease] = {}
        for number, lane in enumerate(grant.lanes):
            if lane.target == self._rank:
                form = form_of(lane.parts, tuple(self._pool.stores))
                inflows[number] = _Inflow(form, tables, deque(stretches(contents, grant, form)))
                if not inflows[number].awaited:
                    self._tell(grant.lease, number, None)

    def forget(self, lease_id: str) -> None:
        del self._by_lease[lease_id]

    def write(self, lease_id: str, lane: int, chunk: memoryview, transport: Transport) -> None:
        """Takes the lane's next chunk. One that does not fit is dropped, and the commit then fails."""
        if (inflow := self._by_lease.get(lease_id, {}).get(lane)) is None or not inflow.awaited:
            return
        form, (index, positions) = inflow.form, inflow.awaited[0]
        count, rest = divmod(len(chunk), form.position_bytes or 1)
        if positions is None and len(chunk) == form.slot_bytes:
            self._pool.write_slot(form.slotted, inflow.tables[index], chunk)
        elif positions is not None and 0 < count <= len(positions) and not rest:
            self._pool.write_positions(form.paged, inflow.tables[index], positions[:count], chunk)
        else:
            return
        inflow.awaited.popleft()
        if positions and positions[count:]:
            inflow.awaited.appendleft(Stretch(index, positions[count:]))
        inflow.size_bytes += len(chunk)
        inflow.checksum.update(chunk)  # after the copy, so that a change before or during it shows
        self._tell(lease_id, lane, transport)

    def _tell(self, lease_id: str, lane: int, transport: Transport | None) -> None:
        inflow = self._by_lease[lease_id][lane]
        checksum = None if inflow.awaited else inflow.checksum.hexdigest()
        self._report(Receipt(lease_id, lane, inflow.size_bytes, transport, checksum))
