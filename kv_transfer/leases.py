"""The receiver's books: room that is set aside for KV on its way.

A lease is its sender's until commit. Till then the sender's disconnect, the master's abort or a running
stream's need for a page ends it. After commit it is the master's, and ends when the log that it was for
claims it or is aborted. A lease begins with the pages of its prefix that are in the
cache, which need not travel, and those that it brings join the cache at its commit.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from common.messages import Address, Attempt, KvStatus
from common.prefix_hash import PageHashes, prefix_hash
from kv_transfer.inflows import Inflows, Receipt
from kv_transfer.manifest import Manifest, lanes_between
from kv_transfer.protocol import Commit, Contents, Reserve, Verdict
from model_engine.cache.block_table import BlockTable
from model_engine.cache.pool import Pool
from model_engine.cache.prefix_index import PrefixIndex
from model_engine.cache.state import Table


class OtherRanks:
    """Their inflows, whose receipts are given to `Leases.note`. This node has none."""

    addresses: tuple[Address | None, ...] = (None,)  # by rank, and None for the leader

    def expect(self, contents: Contents, grant: Verdict, tables: Sequence[Table]) -> None:
        pass

    def forget(self, lease_id: str) -> None:
        pass

    def catch_up(self) -> None:
        """Waits until they know of every lease, and the step loop has their receipts. It is not for that thread."""


@dataclass(eq=False)
class Lease:
    id: str
    contents: Contents
    tables: list[BlockTable]  # one for each prefix
    hashes: list[str]  # of the first one's pages
    lanes: int
    receipts: dict[int, Receipt] = field(default_factory=dict)
    committed: bool = False

    @property
    def received_bytes(self) -> int:
        return sum(receipt.size_bytes for receipt in self.receipts.values())


class Leases:
    def __init__(
        self,
        manifest: Manifest,
        pool: Pool,
        index: PrefixIndex,
        allocate: Callable[[int, list[int]], BlockTable | None],
        report: Callable[[KvStatus], None],
        others: OtherRanks,
    ) -> None:
        self.manifest = manifest
        self.inflows = Inflows(pool, others.addresses.index(None), self.note)
        self.others = others
        self._page_size = pool.page_size
        self._index = index
        self._allocate = allocate
        self._report = report
        self.by_attempt: dict[Attempt, Lease] = {}

    def reserve(self, lease_id: str, request: Reserve) -> Verdict:
        contents = request.contents
        if not (lanes := lanes_between(request.manifest, self.manifest, self.others.addresses)):
            return Verdict("refused", reason="the two nodes hold different models")
        if contents.attempt in self.by_attempt:
            return Verdict("refused", reason="the attempt has a lease already")
        first, page_size = contents.prefixes[0], self._page_size
        token_ids, salt, clips = request.token_ids, request.cache_salt, request.clips
        if (first.length, first.hash) != (len(token_ids), prefix_hash(token_ids, salt, clips)):
            return Verdict("refused", reason="the token ids are not those of the prefix")
        hashes = PageHashes(salt, clips).of(token_ids, page_size)
        held, lengths = self._index.find(hashes), [prefix.length for prefix in contents.prefixes]
        shared_tokens = min(contents.stem_tokens, *lengths) // page_size * page_size
        if not (tables := self._tables_for(lengths, held, shared_tokens)):
            return Verdict("busy")
        grant = Verdict("granted", lease_id, len(held) * page_size, shared_tokens, lanes)
        self.by_attempt[contents.attempt] = Lease(lease_id, contents, tables, hashes, len(lanes))
        for inflows in (self.inflows, self.others):
            inflows.expect(contents, grant, tables)
        self._report(KvStatus(contents.attempt, "receiving"))
        return grant

    def note(self, receipt: Receipt) -> None:
        if lease := self._uncommitted(receipt.lease):
            lease.receipts[receipt.lane] = receipt
            if receipt.size_bytes:
                self._report(KvStatus(lease.contents.attempt, "receiving"))

    def commit(self, request: Commit) -> Verdict:
        if (lease := self._uncommitted(request.lease)) is None:
            return Verdict("busy", reason="the lease has ended")
        receipts = [receipt for _, receipt in sorted(lease.receipts.items()) if receipt.checksum]
        checks = {
            "prefix": request.contents == lease.contents,
            "length": len(receipts) == lease.lanes,
            "checksum": request.checksums == tuple(receipt.checksum for receipt in receipts),
        }
        for name, passed in checks.items():
            if not passed:
                self.release(lease.contents.attempt)
                return Verdict("refused", reason=f"the {name} of what arrived is wrong")
        lease.committed = True
        self._close(lease)
        lease.tables[0].publish(lease.hashes)
        transport = max(receipts, key=lambda receipt: receipt.size_bytes).transport
        self._report(KvStatus(lease.contents.attempt, "ready", lease.received_bytes, transport))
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
            if not lease.committed:
                self._close(lease)
            for table in lease.tables:
                table.release()

    def _close(self, lease: Lease) -> None:
        self.inflows.forget(lease.id)
        self.others.forget(lease.id)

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
