"""Copies running streams' KV to other nodes, when this one drains or turns to prefill.

A stream keeps decoding while its KV travels, since a finished position is never written again. So the node that takes
it over computes only the few tokens that came in the meantime, and the client hardly sees a pause.
"""

from collections.abc import Collection

from baton_common.protocol.messages import Attempt, KvTransferStatus, MigrateCommand
from kv_transfer.protocol import KvPrefixInfo, KvTransferContents
from kv_transfer.send.sender import KvSender, KvSenderFactory, SendStatus
from model_engine.scheduling.scheduler import Scheduler
from node_runtime.hooks.base import Emit, StepLoopHook


class MigrationHook(StepLoopHook):
    def __init__(self, scheduler: Scheduler, factory: KvSenderFactory, emit: Emit) -> None:
        self._scheduler, self._factory, self._emit = scheduler, factory, emit
        self._senders: dict[Attempt, KvSender] = {}

    @property
    def transfers(self) -> Collection[Attempt]:
        return self._senders

    def start(self, command: MigrateCommand) -> None:
        self.abort(command.attempt)
        choices = self._scheduler.sequences.get(command.attempt, {}).values()
        movable = [each for each in choices if each.computed and not each.pending_logprobs]
        if not (tables := {each: each.table.share(each.computed) for each in movable if each.table}):
            self._emit(KvTransferStatus(command.successor, "empty"))
            return

        def on_status(status: SendStatus) -> None:
            if status != "granted" and self._senders.get(command.attempt) is sender:
                self.abort(command.attempt)
                if status != "committed":
                    self._emit(KvTransferStatus(command.successor, status))

        prefixes = tuple(KvPrefixInfo.of(sequence, sequence.computed) for sequence in tables)
        are_alike = len({sequence.kv_salt for sequence in tables}) == 1  # with LongRoPE, one may have changed its KV
        first = next(iter(tables))
        plan = KvTransferContents(command.successor, prefixes, first.prompt_tokens if are_alike else 0)
        sender = self._factory.create(plan, list(tables.values()), first, command, on_status)
        self._senders[command.attempt] = sender
        sender.offer(max(prefix.length for prefix in prefixes))
        sender.start()

    def abort(self, attempt: Attempt) -> None:
        if sender := self._senders.pop(attempt, None):
            sender.release()
