"""KV that a node copies to others, when it drains or turns to prefill.

The streams run on while it travels, since a finished position is never written again. So the node that takes
a stream over computes only the few tokens that came in the meantime, and the client hardly sees a pause.
"""

from collections.abc import Collection

from baton_common.protocol.messages import Attempt, KvStatus, Migrate
from kv_transfer.protocol import KvPrefix, TransferPlan
from kv_transfer.send.sender import KvSender, SendStatus
from node_runtime.hooks.base import NodeHook
from node_runtime.workplace import Workplace


class MigrationHook(NodeHook):
    def __init__(self, workplace: Workplace) -> None:
        super().__init__(workplace)
        self._senders: dict[Attempt, KvSender] = {}

    @property
    def transfers(self) -> Collection[Attempt]:
        return self._senders

    def start(self, move: Migrate) -> None:
        self.abort(move.attempt)
        choices = self.scheduler.sequences.get(move.attempt, {}).values()
        tables = {
            each: each.table.share() for each in choices if each.table and each.computed and not each.pending_logprobs
        }
        if not tables:
            self.workplace.outbox.add(KvStatus(move.successor, "empty"))
            return

        def reach(status: SendStatus) -> None:
            if status != "granted" and self._senders.get(move.attempt) is sender:
                self.abort(move.attempt)
                if status != "committed":
                    self.workplace.outbox.add(KvStatus(move.successor, status))

        prefixes = tuple(KvPrefix.of(sequence, sequence.computed) for sequence in tables)
        plan = TransferPlan(move.successor, prefixes, next(iter(tables)).prompt_tokens)
        sender = self._senders[move.attempt] = self.workplace.sender(plan, tables, move, reach)
        sender.offer(max(prefix.length for prefix in prefixes))
        sender.start()

    def abort(self, attempt: Attempt) -> None:
        if sender := self._senders.pop(attempt, None):
            sender.release()
