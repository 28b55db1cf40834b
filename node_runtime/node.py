"""The step loop, the one thread that changes the engine."""

import threading
from dataclasses import replace

from llguidance import LLTokenizer

from common.messages import Abort, Continue, Drain, Drop, Failed, Load, Move, Order, Started
from model_engine.step import Span
from node_runtime.intake import Intake
from node_runtime.role import Role


class Node:
    def __init__(self, role: Role, vocabulary: LLTokenizer | None) -> None:
        self.role = role
        self.inbox = role.workplace.inbox
        self.outbox = role.workplace.outbox
        self._engine = role.workplace.engine
        self._intake = Intake(role, vocabulary, self._fail)
        self.draining = threading.Event()

    @property
    def drained(self) -> bool:
        """A master hangs up on a draining node once it has taken its work away."""
        return self.draining.is_set() and not self.outbox.masters

    def run(self) -> None:
        worked = False
        while not self.drained:
            self.inbox.run_pending(wait=not worked)
            worked = self.step()

    def step(self) -> bool:
        """Says whether there was anything to compute."""
        self.role.before_step()
        if plan := self._engine.scheduler.plan():
            self._announce_starts(plan)
            if self.outbox.has_events:  # such as KV that is whole, for which a stream would wait out this step
                self._report()
            results = self._engine.runner.execute(plan, on_progress=self._beat)
            self._engine.scheduler.commit(plan, results)
            for result in results:
                if isinstance(result, Failed):
                    self._fail(result)
                else:
                    self.outbox.add(result)
            self.role.after_step()
        self._report()
        return bool(plan)

    def obey(self, order: Order) -> None:
        match order:
            case Abort():
                self._intake.abort(order.attempt)
                self.outbox.heartbeat_due = True  # after a busy answer, the master waits for a fresh report
            case Drop():
                self._intake.drop(order)
            case Move():
                self.role.departures.start(order)
            case Drain():
                self.draining.set()
            case Continue() if reason := self._objection_to(order):
                self._fail(Failed(order.attempt, reason))
            case Continue():
                self._intake.accept(order)

    def forget(self, master: str) -> None:
        """Frees the work of a master whose link is lost."""
        self.outbox.detach(master)
        for attempt in sorted(self.role.attempts() | self._intake.pending.keys()):
            if attempt.master == master:
                self._intake.abort(attempt)

    def load_for(self, master: str) -> Load:
        load, pending = self.role.load(), len(self._intake.pending)
        room_pages, room_sequences = self.role.arrivals.room_for(master)
        return replace(
            load,
            running=load.running + pending,
            waiting=load.waiting + pending,
            draining=self.draining.is_set(),
            room_pages=room_pages,
            room_sequences=room_sequences,
        )

    def _fail(self, failure: Failed) -> None:
        self._intake.abort(failure.attempt)
        self.outbox.add(failure)

    def _objection_to(self, order: Continue) -> str | None:
        """The master checks these too. The kernels check no bounds, so the node does not rely on that."""
        answers = [choice.token_ids for choice in order.choices]
        length = len(order.prompt) + max(map(len, answers))
        needed = order.max_length if order.handoff is None else length + 1
        only_scored = length == needed == len(order.prompt) and order.score_from is not None
        if not (order.prompt and (length < needed or only_scored) and needed <= self._engine.max_tokens):
            return f"a log of {length} tokens cannot grow to {needed} on this node"
        biased = [token_id for token_id, _ in order.sampling.logit_bias]
        for token_ids in (order.prompt, *answers, order.stop_ids, biased):
            if token_ids and not 0 <= min(token_ids) <= max(token_ids) < self._engine.vocab_size:
                return "a token id is outside the model's vocabulary"
        return None

    def _announce_starts(self, plan: list[Span]) -> None:
        for sequence in [span.sequence for span in plan if not span.sequence.started]:
            sequence.started = True
            self.outbox.add(Started(sequence.attempt))

    def _beat(self) -> None:
        if self.outbox.heartbeat_due:
            self._report()

    def _report(self) -> None:
        self.outbox.flush(self.load_for)
