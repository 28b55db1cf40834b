"""Leases: the pages that a receiver has reserved for KV on its way.

Until it is committed, a lease ends when its sender disconnects, when the master aborts the attempt, or when a running
stream needs its pages. After the commit it ends only when its request claims it or is aborted. A lease begins with the
pages of its prefix that are cached already, which need not travel, and the pages that arrive join the cache at the
commit. A lease that is only for the cache ends there.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from baton_common.protocol.messages import Address, Attempt, KvTransferStatus
from baton_common.protocol.prefix_hash import PageHashes, prefix_hash, snapshot_name
from kv_transfer.manifest import KvHeadManifest, channels_between
from kv_transfer.protocol import CommitKvMessage, KvPrefixInfo, KvTransferContents, ReserveKvMessage, TransferReply
from kv_transfer.receive.rank_receiver import KvReceiveProgress, RankKvReceiver
from model_engine.cache.block_manager import BlockManager, BlockTable
from model_engine.cache.kv_pool import KvStorage
from model_engine.cache.sliding_window import FROM_THE_START, WindowPrefix
from model_engine.cache.state import PagesAndSlot

MIXED_NUMERICS = "mixed"


class FollowerReceivers:
    """The other ranks' `RankKvReceiver`s, which report to `LeaseTable.record_progress`. This base class has none."""

    addresses: tuple[Address | None, ...] = (None,)  # their KV ports by rank, with None for the leader

    def expect(self, plan: KvTransferContents, grant: TransferReply, tables: Sequence[PagesAndSlot]) -> None:
        pass

    def forget(self, lease_id: str) -> None:
        pass

    def barrier(self) -> None:
        """Waits until they know of every lease, and have reported their progress. The step loop must not call it."""


@dataclass(eq=False)
class Lease:
    id: str
    plan: KvTransferContents
    tables: list[BlockTable]  # one for each prefix
    hashes: list[str]  # of the first prefix's pages
    channels: int
    numerics: str
    progress_by_channel: dict[int, KvReceiveProgress] = field(default_factory=dict)
    committed: bool = False

    @property
    def received_bytes(self) -> int:
        return sum(progress.size_bytes for progress in self.progress_by_channel.values())

    @property
    def has_arrived(self) -> bool:
        return sum(bool(progress.checksum) for progress in self.progress_by_channel.values()) == self.channels


class LeaseTable:
    def __init__(
        self,
        manifest: KvHeadManifest,
        pool: KvStorage,
        blocks: BlockManager,
        allocate: Callable[[int, list[int], WindowPrefix], BlockTable | None],
        report: Callable[[KvTransferStatus], None],
        followers: FollowerReceivers,
        numerics: str = "",
    ) -> None:
        # The numerics class of all KV in the pool. It is mixed for good once KV of another class has arrived, since
        # whatever is computed on top of that differs too.
        self.numerics = numerics
        self.manifest = manifest
        self.rank_receiver = RankKvReceiver(pool, followers.addresses.index(None), self.record_progress)
        self.followers = followers
        self._page_size = pool.page_size
        self._blocks = blocks
        self._allocate = allocate
        self._report = report
        self.by_attempt: dict[Attempt, Lease] = {}

    @property
    def arrived(self) -> set[Attempt]:
        """The attempts whose KV is all here, and which are about to be claimed."""
        return {each for each, lease in self.by_attempt.items() if lease.has_arrived and not lease.plan.cache_only}

    @property
    def stream_lengths(self) -> list[int]:
        plans = (lease.plan for lease in self.by_attempt.values() if not lease.plan.cache_only)
        return [prefix.length for plan in plans for prefix in plan.prefixes]

    def reserve(self, lease_id: str, request: ReserveKvMessage) -> TransferReply:
        plan = request.plan
        if not (channels := channels_between(request.manifest, self.manifest, self.followers.addresses)):
            return TransferReply("refused", reason="the two nodes hold different models")
        if plan.attempt in self.by_attempt:
            return TransferReply("refused", reason="the attempt has a lease already")
        if plan.cache_only and request.numerics != self.numerics:
            return TransferReply("busy", reason="that KV would change this node's answers")
        first, page_size = plan.prefixes[0], self._page_size
        token_ids, salt, media_items = request.token_ids, request.cache_salt, request.media_items
        if (first.length, first.hash) != (len(token_ids), prefix_hash(token_ids, salt, media_items)):
            return TransferReply("refused", reason="the token ids are not those of the prefix")
        pool = self._blocks.window
        if pool and any(prefix.window_start > pool.first_seen(prefix.length) for prefix in plan.prefixes):
            return TransferReply("refused", reason="the sender lacks a part of the sliding window")
        hashes = PageHashes(salt, media_items).of(token_ids, page_size)
        cached, lengths = self._blocks.pages.find(hashes), [prefix.length for prefix in plan.prefixes]
        shared_tokens = min(plan.common_tokens, *lengths) // page_size * page_size
        windows = [self._window_for(prefix, hashes if prefix is first else []) for prefix in plan.prefixes]
        if not (tables := self._tables_for(lengths, cached, shared_tokens, windows)):
            return TransferReply("busy")
        starts = tuple(max(start, (start // page_size + len(pages)) * page_size) for start, pages in windows)
        grant = TransferReply("granted", lease_id, len(cached) * page_size, shared_tokens, channels, "", starts)
        self.by_attempt[plan.attempt] = Lease(lease_id, plan, tables, hashes, len(channels), request.numerics)
        for rank_receiver in (self.rank_receiver, self.followers):
            rank_receiver.expect(plan, grant, tables)
        self._report(KvTransferStatus(plan.attempt, "receiving"))
        return grant

    def record_progress(self, progress: KvReceiveProgress) -> None:
        if lease := self._uncommitted(progress.lease):
            lease.progress_by_channel[progress.channel] = progress
            if progress.size_bytes:
                self._report(KvTransferStatus(lease.plan.attempt, "receiving"))

    def commit(self, request: CommitKvMessage) -> TransferReply:
        if (lease := self._uncommitted(request.lease)) is None:
            return TransferReply("busy", reason="the lease has ended")
        finished = [progress for _, progress in sorted(lease.progress_by_channel.items()) if progress.checksum]
        checks = {
            "prefix": request.plan == lease.plan,
            "length": lease.has_arrived,
            "checksum": request.checksums == tuple(progress.checksum for progress in finished),
        }
        for name, passed in checks.items():
            if not passed:
                self.release(lease.plan.attempt)
                return TransferReply("refused", reason=f"the {name} of what arrived is wrong")
        lease.committed = True
        self._close(lease)
        if lease.numerics != self.numerics:
            self.numerics = MIXED_NUMERICS
        lease.tables[0].publish(lease.hashes)
        if lease.plan.cache_only:
            self._cache_snapshot(lease)
            self.release(lease.plan.attempt)
        transport = max(finished, key=lambda progress: progress.size_bytes).transport
        self._report(KvTransferStatus(lease.plan.attempt, "ready", lease.received_bytes, transport))
        return TransferReply("committed")

    def cancel(self, lease_id: str) -> None:
        if lease := self._uncommitted(lease_id):
            self.release(lease.plan.attempt)

    def revoke_youngest(self) -> bool:
        for attempt, lease in reversed(self.by_attempt.items()):
            if not lease.committed:
                self.release(attempt)
                self._report(KvTransferStatus(attempt, "busy"))
                return True
        return False

    def tables_of(self, master: str) -> list[BlockTable]:
        own = (lease for attempt, lease in self.by_attempt.items() if attempt.master == master)
        return [table for lease in own if not lease.plan.cache_only for table in lease.tables]

    def claim(self, attempt: Attempt) -> Lease | None:
        """Returns the attempt's lease if it is committed. The caller must then release its tables."""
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

    def _cache_snapshot(self, lease: Lease) -> None:
        """The lease's own slot becomes the snapshot. It replaces those of the same output's earlier copies."""
        slots, names = self._blocks.slots, list(map(snapshot_name, lease.hashes))
        if self._blocks.recurrent and self._blocks.caching and lease.plan.prefixes[0].length % self._page_size == 0:
            slots.publish(names[-1:], [lease.tables[0].slot])
            for name in names[lease.plan.common_tokens // self._page_size : -1]:
                slots.forget(name)

    def _close(self, lease: Lease) -> None:
        self.rank_receiver.forget(lease.id)
        self.followers.forget(lease.id)

    def _window_for(self, prefix: KvPrefixInfo, hashes: list[str]) -> WindowPrefix:
        """Where the prefix's sliding layers begin here, and which of their pages need not travel."""
        if (pool := self._blocks.window) is None:
            return FROM_THE_START
        start = max(prefix.window_start, pool.start_after(prefix.length))
        cached = pool.find(hashes[start // self._page_size :])
        return WindowPrefix(start - start % self._page_size if cached else start, cached)

    def _tables_for(
        self, lengths: list[int], cached: list[int], shared_tokens: int, windows: list[WindowPrefix]
    ) -> list[BlockTable]:
        """Allocates a table for every prefix, or for none. Each has room for one more token, for the first step.

        A later window that begins within the first one shares its pages, which this enters into `windows`.
        """
        tables: list[BlockTable] = []
        for index, length in enumerate(lengths):
            if not tables:
                table = self._allocate(length + 1, cached, windows[0])
            else:
                if (start := windows[index].start) >= windows[0].start:
                    shared = tables[0].window_pages[start // self._page_size : shared_tokens // self._page_size]
                    windows[index] = WindowPrefix(start, shared)
                table = tables[0].fork(shared_tokens, length + 1, windows[index])
            if table is None:
                while tables:
                    tables.pop().release()
                break
            tables.append(table)
        return tables

    def _uncommitted(self, lease_id: str) -> Lease | None:
        return next((lease for lease in self.by_attempt.values() if lease.id == lease_id and not lease.committed), None)
