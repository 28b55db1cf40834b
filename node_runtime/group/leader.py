"""The followers, as the leader's engine and its transfers see them."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from queue import Empty, SimpleQueue

from baton_common.protocol.messages import RankTimeTotals
from kv_transfer.protocol import KvTransferContents, TransferReply
from kv_transfer.receive.leases import FollowerReceivers
from kv_transfer.receive.rank_receiver import KvReceiveProgress
from kv_transfer.send.outgoing_kv import OutgoingKv
from kv_transfer.send.rank_sender import Checksums, KvDestination, RankKvSendHandle
from kv_transfer.tiers.rank_tiers import KvEntry
from model_engine.cache.state import PagesAndSlot
from model_engine.execution.model_shard import ShardInfo
from model_engine.execution.pool_sizing import KvPoolSize
from model_engine.parallel.communicator import LONGEST_STEP_S, RankLost
from model_engine.parallel.followers import FollowerRanks
from model_engine.scheduling.scheduled_chunk import ScheduledChunk
from node_runtime.group import protocol
from node_runtime.group.protocol import MESSAGE, BlockTableMessage, Message, RankHello, RankLink, ScheduledChunkMessage
from node_runtime.group.rendezvous import RankLaunchInfo
from node_runtime.hooks.tiers import FollowerTiers
from node_runtime.inbox import StepLoopInbox


class RankGroup(FollowerRanks, FollowerReceivers, FollowerTiers):
    """The leader's links to its followers. With no followers, it does nothing."""

    def __init__(
        self, launch: RankLaunchInfo, joined: dict[int, tuple[RankHello, RankLink]], inbox: StepLoopInbox
    ) -> None:
        self.hellos = {rank: hello for rank, (hello, _) in joined.items()}
        self.addresses = tuple(self.hellos[r].kv_address if r in joined else None for r in range(launch.layout.ranks))
        # What to do, on the step loop's thread, when a follower has received KV or wants to leave.
        self.on_progress: Callable[[KvReceiveProgress], None] = lambda progress: None
        self.on_drain_request: Callable[[], None] = lambda: None
        self._launch, self._layout, self._inbox = launch, launch.layout, inbox
        self._links = {rank: link for rank, (_, link) in joined.items()}
        self._tp_group = [rank for rank in launch.layout.tp_group if rank in joined]
        self._shard_infos = {rank: Future[ShardInfo]() for rank in joined}
        self._times = dict.fromkeys(joined, RankTimeTotals(0, 0))
        self._stage_progress = SimpleQueue[bool]()  # from the earlier stages; True once a batch has left the last
        self._barriers = {rank: deque[threading.Event]() for rank in joined}
        self._transfers = itertools.count()
        self._checksums: dict[tuple[int, int], Future[str]] = {}  # by transfer and channel
        self._on_loaded: dict[int, Callable[[int], None]] = {}  # by the load's number
        self._shutting_down = False
        for rank in joined:
            threading.Thread(target=self._listen, args=(rank,), name=f"rank-{rank}", daemon=True).start()

    def shut_down(self, trouble: str | None = None) -> None:
        self._shutting_down = True
        self.broadcast(protocol.RankShutdown(trouble))

    def broadcast(self, message: Message, ranks: Iterable[int] | None = None) -> None:
        if links := [self._links[rank] for rank in (self._links if ranks is None else ranks)]:
            data = MESSAGE.encode(message)
            for link in links:
                link.send(data)

    # For the engine.

    def shard_infos(self) -> dict[int, ShardInfo]:
        return {rank: info.result() for rank, info in self._shard_infos.items()}

    def times(self) -> dict[int, RankTimeTotals]:
        return dict(self._times)

    def allocate(self, size: KvPoolSize) -> None:
        self.broadcast(protocol.AllocateKvPoolCommand(size))

    def launch(self, chunks: list[ScheduledChunk]) -> None:
        if self._links:
            self.broadcast(
                protocol.BeginStepCommand(
                    [
                        ScheduledChunkMessage(
                            BlockTableMessage.of(chunk.table), chunk.start, chunk.token_ids, chunk.inputs
                        )
                        for chunk in chunks
                    ]
                )
            )

    def execute(self, on_progress: Callable[[], None]) -> None:
        try:
            while self._layout.stage and not self._stage_progress.get(timeout=LONGEST_STEP_S):
                on_progress()
        except Empty:
            raise RankLost(f"An earlier stage of this node has been silent for {LONGEST_STEP_S:g} s.") from None
        self.broadcast(protocol.FinishStepCommand(), self._tp_group)

    def request_logits(self, rows: Sequence[int]) -> None:
        self.broadcast(protocol.ComputeLogitsCommand(list(rows)), self._tp_group)

    def copy(self, source: PagesAndSlot, target: PagesAndSlot, positions: range) -> None:
        self.broadcast(
            protocol.CopyStateCommand(
                BlockTableMessage.of(source), BlockTableMessage.of(target), (positions.start, positions.stop)
            )
        )

    # For transfers.

    def expect(self, plan: KvTransferContents, grant: TransferReply, tables: Sequence[PagesAndSlot]) -> None:
        self.broadcast(protocol.RankExpectKv(plan, grant, [*map(BlockTableMessage.of, tables)]))

    def forget(self, lease_id: str) -> None:
        self.broadcast(protocol.ForgetLeaseCommand(lease_id))

    def barrier(self) -> None:
        barriers = {rank: threading.Event() for rank in self._links}
        for rank, reached in barriers.items():
            with self._links[rank].lock:
                self._barriers[rank].append(reached)
                self._links[rank].send(protocol.RankBarrierMessage())
        for reached in barriers.values():
            reached.wait()

    def rank_senders(self, outgoing: OutgoingKv) -> list[RankKvSendHandle]:
        return [_FollowerSenders(self, next(self._transfers), outgoing)] if self._links else []

    def checksums(self, transfer: int, grant: TransferReply) -> Checksums:
        """Returns a future checksum for each channel that a follower sends."""
        channels = {
            number: Future[str]() for number, channel in enumerate(grant.channels) if channel.source in self._links
        }
        self._checksums.update({(transfer, number): checksum for number, checksum in channels.items()})
        return channels

    # For the KV tiers.

    def save(self, entries: Sequence[KvEntry]) -> None:
        self.broadcast(protocol.SaveEntriesCommand(list(entries)))

    def cancel_save(self, name: str) -> None:
        self.broadcast(protocol.CancelSaveCommand(name))

    def load(self, number: int, entries: Sequence[KvEntry], on_loaded: Callable[[int], None]) -> None:
        self._on_loaded[number] = on_loaded
        self.broadcast(protocol.LoadEntriesCommand(number, list(entries)))

    def cancel_load(self, number: int) -> None:
        self._on_loaded.pop(number, None)
        self.broadcast(protocol.CancelLoadCommand(number))

    def _listen(self, rank: int) -> None:
        trouble = f"Rank {rank} of this node is gone, so the others end too."
        for message in self._links[rank]:
            match message:
                case protocol.ShardLoaded(info):
                    self._shard_infos[rank].set_result(info)
                case protocol.RankStepReport(time, computed):
                    self._times[rank] = time
                    if rank < self._layout.leader:
                        self._stage_progress.put(computed and rank == self._layout.leader - self._layout.tp)
                case protocol.RankKvReceived(progress):
                    self._inbox.post(partial(self.on_progress, progress))
                case protocol.RankKvSent(transfer, channel, None, reason):
                    self._checksums.pop((transfer, channel)).set_exception(ConnectionError(f"rank {rank}: {reason}"))
                case protocol.RankKvSent(transfer, channel, str(checksum)):
                    self._checksums.pop((transfer, channel)).set_result(checksum)
                case protocol.RankEntriesLoaded(number, count) if on_loaded := self._on_loaded.get(number):
                    on_loaded(count)
                case protocol.RankBarrierMessage():
                    self._barriers[rank].popleft().set()
                case protocol.FollowerWantsDrain():
                    self._inbox.post(lambda: self.on_drain_request())
                case protocol.RankShutdown(reason):
                    trouble = f"Rank {rank}: {reason}"
                    break
        if not self._shutting_down:
            self.shut_down(trouble)
            self._launch.end(trouble)


class _FollowerSenders:
    """The `RankKvSender`s of all followers for one transfer, driven over their links."""

    def __init__(self, group: RankGroup, transfer: int, outgoing: OutgoingKv) -> None:
        self._group = group
        self._transfer = transfer
        self._tables = outgoing.tables
        group.broadcast(protocol.OpenTransferCommand(transfer, outgoing.plan))

    def offer(self, computed: int) -> None:
        self._group.broadcast(
            protocol.RankKvComputed(self._transfer, computed, [*map(BlockTableMessage.of, self._tables)])
        )

    def send(self, grant: TransferReply, destination: KvDestination) -> Checksums:
        checksums = self._group.checksums(self._transfer, grant)
        self._group.broadcast(protocol.RankSendKv(self._transfer, grant, destination))
        return checksums

    def release(self) -> None:
        self._group.broadcast(protocol.CloseTransferCommand(self._transfer))
