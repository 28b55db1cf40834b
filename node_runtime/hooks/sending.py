"""The base of the hooks that send KV which is already computed, so all of it is offered at once."""

from collections.abc import Collection

from baton_common.protocol.messages import Attempt, KvTransferStatus
from kv_transfer.protocol import KvTransferContents
from kv_transfer.send.sender import KvSender, KvSenderFactory, KvSource, KvTarget, SendStatus
from model_engine.cache.block_manager import BlockTable
from model_engine.scheduling.scheduler import Scheduler
from node_runtime.hooks.base import Emit, StepLoopHook


class KvSendingHook(StepLoopHook):
    def __init__(self, scheduler: Scheduler, factory: KvSenderFactory, emit: Emit) -> None:
        self._scheduler, self._factory, self._emit = scheduler, factory, emit
        self._senders: dict[Attempt, KvSender] = {}

    @property
    def transfers(self) -> Collection[Attempt]:
        return self._senders

    def abort(self, attempt: Attempt) -> None:
        if sender := self._senders.pop(attempt, None):
            sender.release()

    def _send(
        self, attempt: Attempt, plan: KvTransferContents, tables: list[BlockTable], first: KvSource, to: KvTarget
    ) -> None:
        """An abort of `attempt` ends the transfer. A failure is reported under the plan's attempt."""

        def on_status(status: SendStatus) -> None:
            if status != "granted" and self._senders.get(attempt) is sender:
                self.abort(attempt)
                if status != "committed":
                    self._emit(KvTransferStatus(plan.attempt, status))

        sender = self._senders[attempt] = self._factory.create(plan, tables, first, to, on_status)
        sender.offer(max(prefix.length for prefix in plan.prefixes))
        sender.start()
