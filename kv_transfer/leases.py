"""The receiver's books: room that is set aside for KV on its way.

A lease is its sender's until commit. Till then the sender's disconnect, the master's abort or a running
stream's need for a page ends it. After commit it is the master's, and ends when the log that it was for
claims it or is aborted. Chunks name their lease, and one that has ended takes no more, so a late chunk
never lands in pages that have gone to someone else. A lease begins with the pages of its prefix that are in the
cache, which need not travel, and those that it brings join the cache at its commit.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import xxhash

from common.messages import Attempt, KvStatus, Transport
from common.prefix_hash import PageHashes, prefix_hash
from kv_transfer.cargo import Stretch, stretches
from kv_transfer.manifest import Manifest
from kv_transfer.protocol import Commit, Contents, Reserve, Verdict
from model_engine.cache.block_table import BlockTable
from model_engine.cache.pool import Pool
from model_engine.cache.prefix_index import PrefixIndex


@dataclass(eq=False)
class Lease:
    id: str
    contents: Contents
    tables: list[BlockTable]  # one for each prefix
    hashes: list[str]  # of the first one's pages
    awaited: deque[Stretch]
    received_bytes: int = 0
    checksum: xxhash.xxh3_128 = field(default_factory=xxhash.xxh3_128)
    transport: Transport | None = None
    committed: bool = False


class Leases:
    def __init__(
        self,
        manifest: Manifest,
        pool: Pool,
        index: PrefixIndex,
        allocate: Callable[[int, list[int]], BlockTable | None],
        report: Callable[[KvStatus], None],
    ) -> None:
        self.manifest = manifest
        self._pool = pool
        self._index = index
        self._allocate = allocate
        self._report = report
        self.by_attempt: dict[Attempt, Lease] = {}

    def reserve(self, lease_id: str, request: Reserve) -> Verdict:
        contents = request.contents
        if request.manifest != self.manifest:
            return Verdict("refused", reason="the two nodes hold different models")
        if contents.attempt in self.by_attempt:
            return Verdict("refused", reason="the attempt has a lease already")
        first, page_size = contents.prefixes[0], self._pool.page_size
        token_ids, salt, clips = request.token_ids, request.cache_salt, request.clips
        if (first.length, first.hash) != (len(token_ids), prefix_hash(token_ids, salt, clips)):
            return Verdict("refused", reason="the token ids are not those of the prefix")
        hashes = PageHashes(salt, clips).of(token_ids, page_size)
        held, lengths = self._index.find(hashes), [prefix.length for prefix in contents.prefixes]
        shared_tokens = min(contents.stem_tokens, *lengths) // page_size * page_size
        if not (tables := self._tables_for(lengths, held, shared_tokens)):
            return Verdict("busy")
        grant = Verdict("granted", lease_id, len(held) * page_size, shared_tokens)
        awaited = deque(stretches(request, tables, grant))
        self.by_attempt[contents.attempt] = Lease(lease_id, contents, tables, hashes, awaited)
        self._report(KvStatus(contents.attempt, "receiving"))
        return grant

    def write(self, lease_id: str, chunk: memoryview, transport: Transport) -> None:
        """Takes the stream's next chunk. One that does not fit is dropped, and the commit then fails."""
        if (lease := self._uncommitted(lease_id)) is None or not lease.awaited:
            return
        table, positions = lease.awaited[0]
        count, rest = divmod(len(chunk), self.manifest.position_bytes)
        if positions is None and len(chunk) == self.manifest.slot_bytes:
            self._pool.write_slot(table, chunk)
        elif positions is not None and 0 < count <= len(positions) and not rest:
            self._pool.write_positions(table, positions.start, positions.start + count, chunk)
        else:
            return
        lease.awaited.popleft()
        if positions and positions[count:]:
            lease.awaited.appendleft(Stretch(table, positions[count:]))
        lease.received_bytes += len(chunk)
        lease.checksum.update(chunk)
        lease.transport = transport
        self._report(KvStatus(lease.contents.attempt, "receiving"))

    def commit(self, request: Commit) -> Verdict:
        if (lease := self._uncommitted(request.lease)) is None:
            return Verdict("busy", reason="the lease has ended")
        checks = {
            "prefix": request.contents == lease.contents,
            "length": not lease.awaited,
            "checksum": request.checksum == lease.checksum.hexdigest(),
        }
        for name, passed in checks.items():
            if not passed:
                self.release(lease.contents.attempt)
                return Verdict("refused", reason=f"the {name} of what arrived is wrong")
        lease.committed = True
        lease.tables[0].publish(lease.hashes)
        self._report(KvStatus(lease.contents.attempt, "ready", lease.received_bytes, lease.transport))
        return Verdict("committed")

    def cancel(self, lease_id: str) -> None:
        if lease := self._uncommitted(lease_id):
            self.release(lease.contents.attempt)

    def revoke_youngest(self) -> bool:
        for attempt, lease in reversed(self.by_attempt.items()):
            if not lease.committed:
                self.release(attempt)
                self._report(KvStatus(attempt, "busy"))
                return True
        return False

    def tables_of(self, master: str) -> list[BlockTable]:
        return [
            table for attempt, lease in self.by_attempt.items() if attempt.master == master for table in lease.tables
        ]

    def claim(self, attempt: Attempt) -> Lease | None:
        """Hands over the attempt's lease, with the duty to release its tables, if it is committed."""
        if attempt in self.by_attempt and self.by_attempt[attempt].committed:
            return self.by_attempt.pop(attempt)
        self.release(attempt)
        return None

    def release(self, attempt: Attempt) -> None:
        if lease := self.by_attempt.pop(attempt, None):
            for table in lease.tables:
                table.release()

    def _tables_for(self, lengths: list[int], held: list[int], shared_tokens: int) -> list[BlockTable]:
        """All or none. Each has room for one more token, for the first step."""
        tables: list[BlockTable] = []
        for length in lengths:
            table = tables[0].branch(shared_tokens, length + 1) if tables else self._allocate(length + 1, held)
            if table is None:
                while tables:
                    tables.pop().release()
                break
            tables.append(table)
        return tables

    def _uncommitted(self, lease_id: str) -> Lease | None:
        return next((lease for lease in self.by_attempt.values() if lease.id == lease_id and not lease.committed), None)
