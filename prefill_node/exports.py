"""Adds "export the KV, stop after one token" to the engine.

An order waits in the scheduler, holding nothing, until its turn is near. So decode's pages are reserved just
before they are filled, however long the queue is.
"""

from collections.abc import Collection
from functools import partial

from common.messages import Attempt, Continue, KvStatus
from kv_transfer.sender import Milestone
from model_engine.sequence import Sequence
from node_runtime.duty import Duty
from node_runtime.workplace import Workplace
from prefill_node.export import Export


class Exports(Duty):
    def __init__(self, workplace: Workplace) -> None:
        super().__init__(workplace)
        self._begun: dict[Attempt, Export] = {}

    @property
    def transfers(self) -> Collection[Attempt]:
        return self._begun

    @property
    def lingering(self) -> int:
        return sum(attempt not in self.scheduler.sequences for attempt in self._begun)

    def accept(self, order: Continue, sequence: Sequence) -> bool:
        if order.handoff is None:
            return False
        notify = partial(self._reach, order.attempt)
        sequence.gates.append(Export(order.handoff, sequence, self.workplace, notify, self._begun))
        self.scheduler.add(sequence)
        return True

    def abort(self, attempt: Attempt) -> None:
        if export := self._begun.pop(attempt, None):
            export.release()
            self.scheduler.remove(attempt)

    def reclaim(self) -> bool:
        if (youngest := next(reversed(self._begun), None)) is not None:
            self._reach(youngest, "busy")
        return youngest is not None

    def after_step(self) -> None:
        for attempt, export in list(self._begun.items()):
            if export.needless:
                self.abort(attempt)
            else:
                export.send_what_is_computed()

    def _reach(self, attempt: Attempt, milestone: Milestone) -> None:
        if attempt not in self._begun:
            return
        if milestone == "granted":
            self._begun[attempt].is_open = True
            return
        self.abort(attempt)
        if milestone != "committed":
            self.workplace.outbox.add(KvStatus(attempt, milestone))
