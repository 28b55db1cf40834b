"""A rank that carries out its leader's commands. As on the leader, only one thread changes the pool."""

import threading
from collections import deque
from concurrent.futures import Future
from functools import partial
from time import monotonic
from typing import NoReturn

from baton_common.errors import first_line
from baton_common.settings import NodeSettings
from kv_transfer.receive.rank_receiver import RankKvReceiver
from kv_transfer.send.outgoing_kv import OutgoingKv
from kv_transfer.send.rank_sender import KvDialer, RankKvSender
from kv_transfer.tiers.rank_tiers import RankKvTiers, open_tiers
from model_engine.backends.batch import Batch
from model_engine.cache.kv_pool import KvStorage
from model_engine.execution.model_shard import ModelShard
from model_engine.execution.pipeline_stage import PipelineStage
from model_engine.execution.pool_sizing import KvPoolSize
from node_runtime.group import protocol
from node_runtime.group.protocol import KvCommand, RankLink, StepCommand, TierCommand
from node_runtime.group.rendezvous import RankLaunchInfo
from node_runtime.inbox import StepLoopInbox

_PROGRESS_S = 0.02


class FollowerRank:
    def __init__(self, launch: RankLaunchInfo, link: RankLink) -> None:
        self.inbox = StepLoopInbox()
        self._launch = launch
        self._link = link
        self._size = Future[KvPoolSize]()
        threading.Thread(target=self._listen, name="leader", daemon=True).start()

    def set_up(self, shard: ModelShard, kv_endpoint: KvDialer, settings: NodeSettings) -> RankKvReceiver:
        self._link.send(protocol.ShardLoaded(shard.info))
        stage = shard.with_pool(self._size.result())
        self._steps = _FollowerStepHandler(stage, self._link)
        self._kv = _FollowerKvHandler(stage, kv_endpoint, self._link)
        self._tiers = _FollowerTierHandler(stage.pool, settings, kv_endpoint.rank, self._link)
        return self._kv.rank_receiver

    def run(self) -> NoReturn:
        while True:
            self.inbox.run_pending()

    def _listen(self) -> None:
        trouble: str | None = "The leader of this node is gone, so this rank ends too."
        for message in self._link:
            if isinstance(message, protocol.RankShutdown):
                trouble = message.trouble
                break
            if isinstance(message, protocol.AllocateKvPoolCommand):
                self._size.set_result(message.size)
            else:
                self.inbox.post(partial(self._handle, message))
        self._launch.end(trouble)

    def _handle(self, command: protocol.Message) -> None:
        if isinstance(command, StepCommand):
            self._steps.handle(command)
        elif isinstance(command, KvCommand):
            self._kv.handle(command)
        elif isinstance(command, TierCommand):
            self._tiers.handle(command)
        else:
            self._link.send(protocol.RankBarrierMessage())


class _FollowerStepHandler:
    def __init__(self, stage: PipelineStage, link: RankLink) -> None:
        self._stage = stage
        self._link = link
        self._launched = deque[Batch]()
        self._reported_at = 0.0

    def handle(self, command: StepCommand) -> None:
        stage = self._stage
        is_last = stage.comm.layout.is_last
        with stage.working():
            match command:
                case protocol.BeginStepCommand(chunks) if is_last:
                    self._launched.append(batch := Batch.of(chunks, stage.pool))
                    stage.embed(batch)
                case protocol.BeginStepCommand(chunks):
                    stage.compute(Batch.of(chunks, stage.pool), self._report_progress)
                case protocol.FinishStepCommand():
                    stage.compute(self._launched.popleft(), lambda: None)
                    stage.backend.synchronize()
                case protocol.ComputeLogitsCommand(rows):
                    stage.logits(rows, lambda: None)
                case protocol.CopyStateCommand(source, target, positions):
                    stage.pool.copy(source, target, range(*positions))
        if isinstance(command, protocol.FinishStepCommand if is_last else protocol.BeginStepCommand):
            self._link.send(protocol.RankStepReport(stage.time, computed=True))

    def _report_progress(self) -> None:
        """Tells the leader that this stage is still computing, so that it keeps sending heartbeats while it waits."""
        if monotonic() > self._reported_at + _PROGRESS_S:
            self._reported_at = monotonic()
            self._link.send(protocol.RankStepReport(self._stage.time))


class _FollowerKvHandler:
    def __init__(self, stage: PipelineStage, kv_endpoint: KvDialer, link: RankLink) -> None:
        self.rank_receiver = RankKvReceiver(
            stage.pool, kv_endpoint.rank, lambda progress: link.send(protocol.RankKvReceived(progress))
        )
        self._pool = stage.pool
        self._kv_endpoint = kv_endpoint
        self._link = link
        self._rank_senders: dict[int, RankKvSender] = {}

    def handle(self, command: KvCommand) -> None:
        match command:
            case protocol.RankExpectKv(plan, grant, tables):
                self.rank_receiver.expect(plan, grant, tables)
            case protocol.ForgetLeaseCommand(lease):
                self.rank_receiver.forget(lease)
            case protocol.OpenTransferCommand(transfer, plan):
                self._rank_senders[transfer] = RankKvSender(
                    OutgoingKv(plan, self._pool, [], lambda: None), self._kv_endpoint
                )
            case protocol.RankKvComputed(transfer, computed, tables):
                self._rank_senders[transfer].outgoing.tables = tables
                self._rank_senders[transfer].offer(computed)
            case protocol.RankSendKv(transfer, grant, destination) if transfer in self._rank_senders:
                for channel, checksum in self._rank_senders[transfer].send(grant, destination).items():
                    checksum.add_done_callback(partial(self._report_sent, transfer, channel))
            case protocol.RankSendKv(transfer, grant):
                for channel in [
                    number for number, each in enumerate(grant.channels) if each.source == self._kv_endpoint.rank
                ]:
                    self._link.send(protocol.RankKvSent(transfer, channel, None, "its pages were released"))
            case protocol.CloseTransferCommand(transfer):
                self._rank_senders.pop(transfer).release()

    def _report_sent(self, transfer: int, channel: int, checksum: Future[str]) -> None:
        if error := checksum.exception():
            self._link.send(protocol.RankKvSent(transfer, channel, None, first_line(error)))
        else:
            self._link.send(protocol.RankKvSent(transfer, channel, checksum.result()))


class _FollowerTierHandler:
    def __init__(self, pool: KvStorage, settings: NodeSettings, rank: int, link: RankLink) -> None:
        self._pool, self._settings, self._rank, self._link = pool, settings, rank, link

    def handle(self, command: TierCommand) -> None:
        match command:
            case protocol.OpenTiersCommand(key, pool_pages):
                self._tiers = RankKvTiers(self._pool, open_tiers(self._settings, key, self._rank, self._pool))
                self._tiers.commit_memory(pool_pages)
            case protocol.SaveEntriesCommand(entries):
                self._tiers.save(entries)
            case protocol.CancelSaveCommand(name):
                self._tiers.cancel_save(name)
            case protocol.LoadEntriesCommand(number, entries):
                self._tiers.load(number, entries, lambda n: self._link.send(protocol.RankEntriesLoaded(number, n)))
            case protocol.CancelLoadCommand(number):
                self._tiers.cancel_load(number)
