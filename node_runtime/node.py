"""The step loop, the one thread that changes the engine."""

import threading
from collections.abc import Callable

from llguidance import LLTokenizer

from common.messages import (
    Abort,
    Continue,
    Drain,
    Drop,
    Failed,
    Load,
    Move,
    Order,
    Pages,
    PeakMemory,
    Piece,
    Queued,
    RoleName,
    Started,
    Switch,
)
from common.speed import Work
from model_engine.flights import Flights
from model_engine.step import Span, work_of
from node_runtime.intake import Intake
from node_runtime.role import Role


class Node:
    def __init__(
        self, role: Role, vocabulary: LLTokenizer | None, peak_memory: Callable[[], PeakMemory] = PeakMemory
    ) -> None:
        self.role = role
        self._peak_memory = peak_memory
        self.inbox = role.workplace.inbox
        self.outbox = role.workplace.outbox
        self._engine = role.workplace.engine
        self._clock = role.workplace.clock
        self._reading_s, self._tokens_read, self._tokens_drafted = 0.0, 0, 0
        self._flights, self._landed_at = Flights(self._engine), 0.0
        self._intake = Intake(role, vocabulary, self._fail)
        self.draining = threading.Event()

    @property
    def role_name(self) -> RoleName:
        return self.role.name

    @property
    def drained(self) -> bool:
        """A master hangs up on a draining node once it has taken its work away."""
        return self.draining.is_set() and not self.outbox.masters and not self._flights

    def run(self) -> None:
        plan: list[Span] = []
        while not self.drained:
            self.inbox.run_pending(wait=not plan)
            plan = self.step()

    def step(self) -> list[Span]:
        """Returns what it has computed."""
        for duty in self.role.duties:
            duty.before_step()
        while self._flights.has_room and (plan := self._engine.plan(now := self._clock())):
            plan = self._flights.share_of(plan)
            self._announce_starts(plan)
            if self.outbox.has_events:  # such as KV that is whole, for which a stream would wait out this step
                self.report()
            self._flights.launch(plan, now)
        plan = self._land() if self._flights else []
        self.report()
        return plan

    def obey(self, order: Order) -> None:
        match order:
            case Abort():
                self._intake.abort(order.attempt)
                self.outbox.heartbeat_due = True  # after a busy answer, the master waits for a fresh report
            case Drop():
                self._intake.drop(order)
            case Piece():
                self.role.encodings.receive(order)
            case Move():
                while self._flights:  # a slot is of one position on all stages only when nothing is in flight
                    self._land()
                self.role.departures.start(order)
            case Drain():
                self.draining.set()
            case Switch():
                self.role.name, self.outbox.heartbeat_due = order.role, True
                self.report()
            case Continue() if reason := self._objection_to(order):
                self._fail(Failed(order.attempt, reason))
            case Continue():
                self.outbox.add(Queued(order.attempt))
                self._intake.accept(order)

    def forget(self, master: str) -> None:
        """Frees the work of a master whose link is lost."""
        self.outbox.detach(master)
        for attempt in sorted(self.role.attempts() | self._intake.pending.keys()):
            if attempt.master == master:
                self._intake.abort(attempt)

    def load_for(self, master: str) -> Load:
        scheduler, duties, pending = self._engine.scheduler, self.role.duties, len(self._intake.pending)
        pages, (room_pages, room_sequences) = scheduler.space.pages, self.role.room_for(master)
        sequences = sum(map(len, scheduler.sequences.values()))
        return Load(
            Pages(pages.total, pages.free, pages.cached, pages.held),
            running=sequences + pending + sum(duty.lingering for duty in duties),
            waiting=sequences + pending - sum(1 + len(each.followers) for each in scheduler.running),
            transfers=sum(len(duty.transfers) for duty in duties),
            draining=self.draining.is_set(),
            room_pages=room_pages,
            room_sequences=room_sequences,
            speed=self._engine.speedometer.speed,
            streams_s=scheduler.pace.streams_s,
            backlog_s=scheduler.waiting.backlog_s + self.role.encodings.backlog_s,
            reading_s=self._reading_s,
            tokens_computed=scheduler.tokens_computed,
            tokens_read=self._tokens_read,
            tokens_drafted=self._tokens_drafted,
            pieces_encoded=self.role.encodings.pieces_encoded,
            preemptions=scheduler.preemptions,
            rank_times=self._engine.rank_times(),
            peak_memory=self._peak_memory(),
        )

    def report(self) -> None:
        space = self._engine.scheduler.space
        self.outbox.flush(self.role.name, self.load_for, space.pages.index, space.slots.index)

    def note_time(self, work: Work, duration_s: float, steps: int = 1, overlap_s: float = 0.0) -> None:
        """In a pipeline, a step overlaps the one before it."""
        self._engine.speedometer.record(work, duration_s)
        if work.prompt_tokens:
            self._tokens_read += steps * work.prompt_tokens
            self._reading_s += steps * max(0.0, duration_s - overlap_s - self._engine.scheduler.pace.streams_s)

    def _land(self) -> list[Span]:
        plan, results, began_at = self._flights.land(on_progress=self._beat)
        for result in results:
            if isinstance(result, Failed):
                self._fail(result)
            else:
                self.outbox.add(result)
        for duty in self.role.duties:
            duty.after_step()
        self._tokens_drafted += sum(len(span.draft) for span in plan)
        overlap_s, self._landed_at = max(0.0, self._landed_at - began_at), self._clock()
        self.note_time(work_of(plan), self._landed_at - began_at, overlap_s=overlap_s)
        return plan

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
        starts = [start for clip in order.clips for start in clip.starts]
        if starts and (
            self._engine.encoder is None or starts != sorted(starts) or order.clips[-1].end > len(order.prompt)
        ):
            return "its clips do not fit the model or the prompt"
        biased = [token_id for token_id, _ in order.sampling.logit_bias]
        for token_ids in (order.prompt, *answers, order.stop_ids, biased):
            if token_ids and not 0 <= min(token_ids) <= max(token_ids) < self._engine.vocab_size:
                return "a token id is outside the model's vocabulary"
        return None

    def _announce_starts(self, plan: list[Span]) -> None:
        for sequence in [span.sequence for span in plan if not span.sequence.started]:
            sequence.started = True
            self.outbox.add(Started(sequence.attempt, sequence.computed))

    def _beat(self) -> None:
        if self.outbox.heartbeat_due:
            self.report()
