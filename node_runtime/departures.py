"""KV that a node copies to others, when it drains or turns to prefill.

The streams run on while it travels, since a finished position is never written again. So the node that takes
a stream over computes only the few tokens that came in the meantime, and the client hardly sees a pause.
"""

from collections.abc import Collection

from common.messages import Attempt, KvStatus, Move
from kv_transfer.protocol import Contents, Prefix
from kv_transfer.sender import Milestone, Sender
from node_runtime.duty import Duty
from node_runtime.workplace import Workplace


class Departures(Duty):
    def __init__(self, workplace: Workplace) -> None:
        super().__init__(workplace)
        self._senders: dict[Attempt, Sender] = {}

    @property
    def transfers(self) -> Collection[Attempt]:
        return self._senders

    def start(self, move: Move) -> None:
        self.abort(move.attempt)
        choices = self.scheduler.sequences.get(move.attempt, {}).values()
        tables = {each: each.table.share() for each in choices if each.table and each.computed and not each.unscored}
        if not tables:
            self.workplace.outbox.add(KvStatus(move.successor, "empty"))
            return

        def reach(milestone: Milestone) -> None:
            if milestone != "granted" and self._senders.get(move.attempt) is sender:
                self.abort(move.attempt)
                if milestone != "committed":
                    self.workplace.outbox.add(KvStatus(move.successor, milestone))

        prefixes = tuple(Prefix.of(sequence, sequence.computed) for sequence in tables)
        contents = Contents(move.successor, prefixes, next(iter(tables)).prompt_tokens)
        sender = self._senders[move.attempt] = self.workplace.sender(contents, tables, move, reach)
        sender.offer(max(prefix.length for prefix in prefixes))
        sender.start()

    def abort(self, attempt: Attempt) -> None:
        if sender := self._senders.pop(attempt, None):
            sender.release()
