"""The followers, as the leader's engine and its transfers see them."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from queue import Empty, SimpleQueue

from baton_common.protocol.messages import RankTime
from kv_transfer.protocol import TransferPlan, TransferReply
from kv_transfer.receive.leases import FollowerReceivers
from kv_transfer.receive.rank_receiver import ChannelProgress
from kv_transfer.send.outgoing_kv import OutgoingKv
from kv_transfer.send.rank_sender import Checksums, KvDestination, RankSendHandle
from model_engine.cache.state import PagesAndSlot
from model_engine.execution.model_shard import ShardInfo
from model_engine.execution.pool_sizing import PoolSize
from model_engine.parallel.communicator import LONGEST_STEP_S, RankLost
from model_engine.parallel.followers import FollowerRanks
from model_engine.scheduling.scheduled_chunk import ScheduledChunk
from node_runtime.group import protocol as said
from node_runtime.group.protocol import MESSAGE, ChunkCopy, Message, RankHello, RankLink, TableCopy
from node_runtime.group.rendezvous import RankLaunch
from node_runtime.inbox import Inbox


class RankGroup(FollowerRanks, FollowerReceivers):
    """With no followers, it does nothing."""

    def __init__(self, seat: RankLaunch, joined: dict[int, tuple[RankHello, RankLink]], inbox: Inbox) -> None:
        self.hellos = {rank: hello for rank, (hello, _) in joined.items()}
        self.addresses = tuple(self.hellos[r].kv_address if r in joined else None for r in range(seat.layout.ranks))
        # What to do, on the step loop's thread, when a follower has received KV or wants to leave.
        self.on_progress: Callable[[ChannelProgress], None] = lambda progress: None
        self.on_leaving: Callable[[], None] = lambda: None
        self._seat, self._layout, self._inbox = seat, seat.layout, inbox
        self._links = {rank: link for rank, (_, link) in joined.items()}
        self._teammates = [rank for rank in seat.layout.teammates if rank in joined]
        self._summaries = {rank: Future[ShardInfo]() for rank in joined}
        self._times = dict.fromkeys(joined, RankTime(0, 0))
        self._news = SimpleQueue[bool]()  # of the earlier stages: whether a step has left the last of them
        self._echoes = {rank: deque[threading.Event]() for rank in joined}
        self._transfers = itertools.count()
        self._checksums: dict[tuple[int, int], Future[str]] = {}  # by transfer and lane
        self._dismissed = False
        for rank in joined:
            threading.Thread(target=self._listen, args=(rank,), name=f"rank-{rank}", daemon=True).start()

    def dismiss(self, trouble: str | None = None) -> None:
        self._dismissed = True
        self.tell(said.Shutdown(trouble))

    def tell(self, message: Message, ranks: Iterable[int] | None = None) -> None:
        if links := [self._links[rank] for rank in (self._links if ranks is None else ranks)]:
            data = MESSAGE.encode(message)
            for link in links:
                link.send(data)

    # For the engine.

    def summaries(self) -> dict[int, ShardInfo]:
        return {rank: summary.result() for rank, summary in self._summaries.items()}

    def times(self) -> dict[int, RankTime]:
        return dict(self._times)

    def allocate(self, size: PoolSize) -> None:
        self.tell(said.AllocatePool(size))

    def begin(self, plan: list[ScheduledChunk]) -> None:
        if self._links:
            self.tell(
                said.BeginStep([ChunkCopy(TableCopy.of(chunk.table), chunk.start, chunk.token_ids) for chunk in plan])
            )

    def finish(self, on_progress: Callable[[], None]) -> None:
        try:
            while self._layout.stage and not self._news.get(timeout=LONGEST_STEP_S):
                on_progress()
        except Empty:
            raise RankLost(f"An earlier stage of this node has been silent for {LONGEST_STEP_S:g} s.") from None
        self.tell(said.FinishStep(), self._teammates)

    def logits(self, rows: Sequence[int]) -> None:
        self.tell(said.ComputeLogits(list(rows)), self._teammates)

    def copy(self, source: PagesAndSlot, target: PagesAndSlot, positions: range) -> None:
        self.tell(said.CopyState(TableCopy.of(source), TableCopy.of(target), (positions.start, positions.stop)))

    # For transfers.

    def expect(self, plan: TransferPlan, grant: TransferReply, tables: Sequence[PagesAndSlot]) -> None:
        self.tell(said.ExpectKv(plan, grant, [*map(TableCopy.of, tables)]))

    def forget(self, lease_id: str) -> None:
        self.tell(said.ForgetLease(lease_id))

    def catch_up(self) -> None:
        echoes = {rank: threading.Event() for rank in self._links}
        for rank, echo in echoes.items():
            with self._links[rank].lock:
                self._echoes[rank].append(echo)
                self._links[rank].send(said.Barrier())
        for echo in echoes.values():
            echo.wait()

    def rank_senders(self, outgoing: OutgoingKv) -> list[RankSendHandle]:
        return [_FollowerSenders(self, next(self._transfers), outgoing)] if self._links else []

    def checksums(self, transfer: int, grant: TransferReply) -> Checksums:
        """Of the followers' lanes."""
        channels = {
            number: Future[str]() for number, channel in enumerate(grant.channels) if channel.source in self._links
        }
        self._checksums.update({(transfer, number): checksum for number, checksum in channels.items()})
        return channels

    def _listen(self, rank: int) -> None:
        trouble = f"Rank {rank} of this node is gone, so the others end too."
        for message in self._links[rank]:
            match message:
                case said.ShardLoaded(summary):
                    self._summaries[rank].set_result(summary)
                case said.StepProgress(time, computed):
                    self._times[rank] = time
                    if rank < self._layout.leader:
                        self._news.put(computed and rank == self._layout.leader - self._layout.tp)
                case said.KvReceived(progress):
                    self._inbox.post(partial(self.on_progress, progress))
                case said.KvSent(transfer, channel, None, reason):
                    self._checksums.pop((transfer, channel)).set_exception(ConnectionError(f"rank {rank}: {reason}"))
                case said.KvSent(transfer, channel, str(checksum)):
                    self._checksums.pop((transfer, channel)).set_result(checksum)
                case said.Barrier():
                    self._echoes[rank].popleft().set()
                case said.DrainRequested():
                    self._inbox.post(lambda: self.on_leaving())
                case said.Shutdown(reason):
                    trouble = f"Rank {rank}: {reason}"
                    break
        if not self._dismissed:
            self.dismiss(trouble)
            self._seat.end(trouble)


class _FollowerSenders:
    """Those of all followers, for one transfer."""

    def __init__(self, group: RankGroup, transfer: int, outgoing: OutgoingKv) -> None:
        self._group = group
        self._transfer = transfer
        self._tables = outgoing.tables
        group.tell(said.OpenTransfer(transfer, outgoing.plan))

    def offer(self, computed: int) -> None:
        self._group.tell(said.KvComputed(self._transfer, computed, [*map(TableCopy.of, self._tables)]))

    def send(self, grant: TransferReply, destination: KvDestination) -> Checksums:
        checksums = self._group.checksums(self._transfer, grant)
        self._group.tell(said.SendKv(self._transfer, grant, destination))
        return checksums

    def release(self) -> None:
        self._group.tell(said.CloseTransfer(self._transfer))
