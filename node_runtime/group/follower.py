"""A rank that does as its leader says. As in any node, one thread changes the pool."""

import threading
from collections import deque
from concurrent.futures import Future
from functools import partial
from time import monotonic
from typing import NoReturn

from common.errors import first_line
from kv_transfer.cargo import Cargo
from kv_transfer.inflows import Inflows
from kv_transfer.shipment import Dock, Shipment
from model_engine.batch import Batch
from model_engine.shard import Shard
from model_engine.sizing import PoolSize
from model_engine.stage import Stage
from node_runtime.group import protocol as said
from node_runtime.group.meeting import Seat
from node_runtime.group.protocol import KvOrder, Link, StepOrder
from node_runtime.inbox import Inbox

_PROGRESS_S = 0.02


class Follower:
    def __init__(self, seat: Seat, link: Link) -> None:
        self.inbox = Inbox()
        self._seat = seat
        self._link = link
        self._size = Future[PoolSize]()
        threading.Thread(target=self._listen, name="leader", daemon=True).start()

    def set_up(self, shard: Shard, dock: Dock) -> Inflows:
        self._link.send(said.Loaded(shard.summary))
        stage = shard.with_pool(self._size.result())
        self._steps, self._kv = _Steps(stage, self._link), _Kv(stage, dock, self._link)
        return self._kv.inflows

    def run(self) -> NoReturn:
        while True:
            self.inbox.run_pending(wait=True)

    def _listen(self) -> None:
        trouble: str | None = "The leader of this node is gone, so this rank ends too."
        for message in self._link:
            if isinstance(message, said.End):
                trouble = message.trouble
                break
            if isinstance(message, said.Allocate):
                self._size.set_result(message.size)
            else:
                self.inbox.post(partial(self._obey, message))
        self._seat.end(trouble)

    def _obey(self, order: said.Message) -> None:
        if isinstance(order, StepOrder):
            self._steps.obey(order)
        elif isinstance(order, KvOrder):
            self._kv.obey(order)
        else:
            self._link.send(said.Echo())


class _Steps:
    def __init__(self, stage: Stage, link: Link) -> None:
        self._stage = stage
        self._link = link
        self._begun = deque[Batch]()
        self._told_at = 0.0

    def obey(self, order: StepOrder) -> None:
        stage, is_last = self._stage, self._stage.crew.place.is_last
        with stage.backend.turn, stage.busy.running():
            match order:
                case said.Begin(spans) if is_last:
                    self._begun.append(batch := Batch.of(spans, stage.pool))
                    stage.embed(batch)
                case said.Begin(spans):
                    stage.compute(Batch.of(spans, stage.pool), self._tell_progress)
                case said.Finish():
                    stage.compute(self._begun.popleft(), lambda: None)
                case said.Logits(rows):
                    stage.logits(rows, lambda: None)
                case said.Copy(source, target, positions):
                    stage.pool.copy(source, target, range(*positions))
        if isinstance(order, said.Finish if is_last else said.Begin):
            self._link.send(said.Progress(stage.time, computed=True))

    def _tell_progress(self) -> None:
        """The leader waits for this stage, and would otherwise seem stuck to its masters."""
        if monotonic() > self._told_at + _PROGRESS_S:
            self._told_at = monotonic()
            self._link.send(said.Progress(self._stage.time))


class _Kv:
    def __init__(self, stage: Stage, dock: Dock, link: Link) -> None:
        self.inflows = Inflows(stage.pool, dock.rank, lambda receipt: link.send(said.Received(receipt)))
        self._pool = stage.pool
        self._dock = dock
        self._link = link
        self._shipments: dict[int, Shipment] = {}

    def obey(self, order: KvOrder) -> None:
        match order:
            case said.Expect(contents, grant, tables):
                self.inflows.expect(contents, grant, tables)
            case said.Forget(lease):
                self.inflows.forget(lease)
            case said.Hold(transfer, contents):
                self._shipments[transfer] = Shipment(Cargo(contents, self._pool, [], lambda: None), self._dock)
            case said.Offer(transfer, computed, tables):
                self._shipments[transfer].cargo.tables = tables
                self._shipments[transfer].offer(computed)
            case said.Ship(transfer, grant, destination) if transfer in self._shipments:
                for lane, checksum in self._shipments[transfer].ship(grant, destination).items():
                    checksum.add_done_callback(partial(self._tell_shipped, transfer, lane))
            case said.Ship(transfer, grant):
                for lane in [number for number, each in enumerate(grant.lanes) if each.source == self._dock.rank]:
                    self._link.send(said.Shipped(transfer, lane, None, "its pages were released"))
            case said.Release(transfer):
                self._shipments.pop(transfer).release()

    def _tell_shipped(self, transfer: int, lane: int, checksum: Future[str]) -> None:
        if error := checksum.exception():
            self._link.send(said.Shipped(transfer, lane, None, first_line(error)))
        else:
            self._link.send(said.Shipped(transfer, lane, checksum.result()))
