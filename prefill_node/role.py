"""Adds "export the KV, stop after one token" to the engine.

Orders wait here, holding nothing, until the engine is about to run out of work. So decode's pages are
reserved just before they are filled, however long the queue is. Streams that were under way go first.
"""

from dataclasses import replace
from functools import partial

from common.messages import Attempt, Continue, Drop, KvStatus, Load
from kv_transfer.sender import Milestone
from model_engine.cache.block_table import BlockTable
from model_engine.sequence import Sequence
from node_runtime.role import Role
from node_runtime.workplace import Workplace
from prefill_node.export import Export

_STEPS_AHEAD = 2  # the next reservation is made while a step still runs, so the engine does not wait for it


class PrefillRole(Role):
    name = "prefill"

    def __init__(self, workplace: Workplace) -> None:
        super().__init__(workplace)
        self._queue: dict[Attempt, tuple[Continue, Sequence]] = {}
        self._exports: dict[Attempt, Export] = {}

    def admit(self, order: Continue, sequence: Sequence) -> None:
        self._queue[order.attempt] = order, sequence
        if order.resumes:
            self._queue = dict(sorted(self._queue.items(), key=lambda entry: not entry[1][0].resumes))

    def drop(self, drop: Drop) -> None:
        if drop.attempt in self._queue:
            _, leader = self._queue[drop.attempt]
            for sequence in (leader, *leader.followers):
                if sequence.choice == drop.choice:
                    sequence.end_at_next_token()
        super().drop(drop)

    def abort(self, attempt: Attempt) -> None:
        self._queue.pop(attempt, None)
        if export := self._exports.pop(attempt, None):
            export.release()
        super().abort(attempt)

    def attempts(self) -> set[Attempt]:
        return super().attempts() | self._queue.keys() | self._exports.keys()

    def reclaim(self) -> bool:
        if not self._exports:
            return super().reclaim()
        self._reach(next(reversed(self._exports)), "busy")
        return True

    def before_step(self) -> None:
        super().before_step()
        window = _STEPS_AHEAD * self.scheduler.chunk_tokens
        for order, sequence in list(self._queue.values()):
            backlog = self.scheduler.backlog_tokens
            if backlog >= window:
                break
            if backlog + self._tokens_reserving_beside(order) >= window:
                continue  # a slow decode node holds up only the orders that are bound for it
            if (table := self.scheduler.allocate(len(sequence.token_ids), sequence.width)) is None:
                break
            self._start(*self._queue.pop(order.attempt), table)

    def after_step(self) -> None:
        for attempt, export in list(self._exports.items()):
            if export.needless:
                self.abort(attempt)
            else:
                export.send_what_is_computed()

    def load(self) -> Load:
        load = super().load()
        outside = len(self._queue) + len(self._exports.keys() - self.scheduler.sequences.keys())
        waiting, transfers = load.waiting + len(self._queue), load.transfers + len(self._exports)
        return replace(load, running=load.running + outside, waiting=waiting, transfers=transfers)

    def _tokens_reserving_beside(self, order: Continue) -> int:
        destination = order.handoff and order.handoff.address
        return sum(e.length for e in self._exports.values() if not e.computing and e.destination == destination)

    def _start(self, order: Continue, sequence: Sequence, table: BlockTable) -> None:
        if order.handoff is None:
            sequence.table = table
            self.scheduler.add(sequence)
            return
        notify = partial(self._reach, order.attempt)
        self._exports[order.attempt] = Export(order.handoff, sequence, table, self.workplace, notify)
        self._exports[order.attempt].start()

    def _reach(self, attempt: Attempt, milestone: Milestone) -> None:
        if attempt not in self._exports:
            return
        if milestone == "granted":
            self._exports[attempt].compute()
            return
        self.abort(attempt)
        if milestone != "committed":
            self.workplace.outbox.add(KvStatus(attempt, milestone))
