"""The followers, as the leader's engine and its transfers see them."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from queue import Empty, SimpleQueue

from common.messages import RankTime
from kv_transfer.cargo import Cargo
from kv_transfer.inflows import Receipt
from kv_transfer.leases import OtherRanks
from kv_transfer.protocol import Contents, Verdict
from kv_transfer.shipment import Checksums, Destination, Shipping
from model_engine.cache.state import Table
from model_engine.parallel.crew import LONGEST_STEP_S, RankLost
from model_engine.parallel.followers import Followers
from model_engine.shard import Summary
from model_engine.sizing import PoolSize
from model_engine.step import Span
from node_runtime.group import protocol as said
from node_runtime.group.meeting import Seat
from node_runtime.group.protocol import MESSAGE, Hello, Link, Message, SpanCopy, TableCopy
from node_runtime.inbox import Inbox


class Group(Followers, OtherRanks):
    """With no followers, it does nothing."""

    def __init__(self, seat: Seat, joined: dict[int, tuple[Hello, Link]], inbox: Inbox) -> None:
        self.hellos = {rank: hello for rank, (hello, _) in joined.items()}
        self.addresses = tuple(self.hellos[r].kv_address if r in joined else None for r in range(seat.place.ranks))
        # What to do, on the step loop's thread, when a follower has received KV or wants to leave.
        self.on_receipt: Callable[[Receipt], None] = lambda receipt: None
        self.on_leaving: Callable[[], None] = lambda: None
        self._seat, self._place, self._inbox = seat, seat.place, inbox
        self._links = {rank: link for rank, (_, link) in joined.items()}
        self._teammates = [rank for rank in seat.place.teammates if rank in joined]
        self._summaries = {rank: Future[Summary]() for rank in joined}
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
        self.tell(said.End(trouble))

    def tell(self, message: Message, ranks: Iterable[int] | None = None) -> None:
        if links := [self._links[rank] for rank in (self._links if ranks is None else ranks)]:
            data = MESSAGE.encode(message)
            for link in links:
                link.send(data)

    # For the engine.

    def summaries(self) -> dict[int, Summary]:
        return {rank: summary.result() for rank, summary in self._summaries.items()}

    def times(self) -> dict[int, RankTime]:
        return dict(self._times)

    def allocate(self, size: PoolSize) -> None:
        self.tell(said.Allocate(size))

    def begin(self, plan: list[Span]) -> None:
        if self._links:
            self.tell(said.Begin([SpanCopy(TableCopy.of(span.table), span.start, span.token_ids) for span in plan]))

    def finish(self, on_progress: Callable[[], None]) -> None:
        try:
            while self._place.stage and not self._news.get(timeout=LONGEST_STEP_S):
                on_progress()
        except Empty:
            raise RankLost(f"An earlier stage of this node has been silent for {LONGEST_STEP_S:g} s.") from None
        self.tell(said.Finish(), self._teammates)

    def logits(self, rows: Sequence[int]) -> None:
        self.tell(said.Logits(list(rows)), self._teammates)

    def copy(self, source: Table, target: Table, positions: range) -> None:
        self.tell(said.Copy(TableCopy.of(source), TableCopy.of(target), (positions.start, positions.stop)))

    # For transfers.

    def expect(self, contents: Contents, grant: Verdict, tables: Sequence[Table]) -> None:
        self.tell(said.Expect(contents, grant, [*map(TableCopy.of, tables)]))

    def forget(self, lease_id: str) -> None:
        self.tell(said.Forget(lease_id))

    def catch_up(self) -> None:
        echoes = {rank: threading.Event() for rank in self._links}
        for rank, echo in echoes.items():
            with self._links[rank].lock:
                self._echoes[rank].append(echo)
                self._links[rank].send(said.Echo())
        for echo in echoes.values():
            echo.wait()

    def shipments(self, cargo: Cargo) -> list[Shipping]:
        return [_Shipments(self, next(self._transfers), cargo)] if self._links else []

    def checksums(self, transfer: int, grant: Verdict) -> Checksums:
        """Of the followers' lanes."""
        lanes = {number: Future[str]() for number, lane in enumerate(grant.lanes) if lane.source in self._links}
        self._checksums.update({(transfer, number): checksum for number, checksum in lanes.items()})
        return lanes

    def _listen(self, rank: int) -> None:
        trouble = f"Rank {rank} of this node is gone, so the others end too."
        for message in self._links[rank]:
            match message:
                case said.Loaded(summary):
                    self._summaries[rank].set_result(summary)
                case said.Progress(time, computed):
                    self._times[rank] = time
                    if rank < self._place.leader:
                        self._news.put(computed and rank == self._place.leader - self._place.tp)
                case said.Received(receipt):
                    self._inbox.post(partial(self.on_receipt, receipt))
                case said.Shipped(transfer, lane, None, reason):
                    self._checksums.pop((transfer, lane)).set_exception(ConnectionError(f"rank {rank}: {reason}"))
                case said.Shipped(transfer, lane, str(checksum)):
                    self._checksums.pop((transfer, lane)).set_result(checksum)
                case said.Echo():
                    self._echoes[rank].popleft().set()
                case said.Leaving():
                    self._inbox.post(lambda: self.on_leaving())
                case said.End(reason):
                    trouble = f"Rank {rank}: {reason}"
                    break
        if not self._dismissed:
            self.dismiss(trouble)
            self._seat.end(trouble)


class _Shipments:
    """Those of all followers, for one transfer."""

    def __init__(self, group: Group, transfer: int, cargo: Cargo) -> None:
        self._group = group
        self._transfer = transfer
        self._tables = cargo.tables
        group.tell(said.Hold(transfer, cargo.contents))

    def offer(self, computed: int) -> None:
        self._group.tell(said.Offer(self._transfer, computed, [*map(TableCopy.of, self._tables)]))

    def ship(self, grant: Verdict, destination: Destination) -> Checksums:
        checksums = self._group.checksums(self._transfer, grant)
        self._group.tell(said.Ship(self._transfer, grant, destination))
        return checksums

    def release(self) -> None:
        self._group.tell(said.Release(self._transfer))
