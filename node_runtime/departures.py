"""KV that a draining node copies to other nodes.

The streams run on while it travels, since a finished position is never written again. So the node that takes
a stream over computes only the few tokens that came in the meantime, and the client hardly sees a pause.
"""

from common.messages import Attempt, KvStatus, Move
from kv_transfer.protocol import Contents, Prefix
from kv_transfer.sender import Milestone, Sender
from node_runtime.workplace import Workplace


class Departures:
    def __init__(self, workplace: Workplace) -> None:
        self._workplace = workplace
        self.senders: dict[Attempt, Sender] = {}

    def start(self, move: Move) -> None:
        self.release(move.attempt)
        choices = self._workplace.engine.scheduler.sequences.get(move.attempt, {}).values()
        tables = {each: each.table.share() for each in choices if each.table and each.computed and not each.unscored}
        if not tables:
            self._workplace.outbox.add(KvStatus(move.successor, "empty"))
            return

        def reach(milestone: Milestone) -> None:
            if milestone != "granted" and self.senders.get(move.attempt) is sender:
                self.release(move.attempt)
                if milestone != "committed":
                    self._workplace.outbox.add(KvStatus(move.successor, milestone))

        prefixes = tuple(Prefix.of(sequence, sequence.computed) for sequence in tables)
        contents = Contents(move.successor, prefixes, next(iter(tables)).prompt_tokens)
        sender = self.senders[move.attempt] = self._workplace.sender(contents, list(tables.values()), move, reach)
        sender.offer(max(prefix.length for prefix in prefixes))
        sender.start()

    def release(self, attempt: Attempt) -> None:
        if sender := self.senders.pop(attempt, None):
            sender.release()
