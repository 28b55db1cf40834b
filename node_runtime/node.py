"""The step loop, the one thread that changes the engine."""

import threading
from collections.abc import Callable

from llguidance import LLTokenizer

from baton_common.protocol.messages import (
    Abort,
    AttemptFailed,
    AttemptQueued,
    AttemptStarted,
    Command,
    Drain,
    DropChoice,
    EncoderInput,
    Generate,
    Migrate,
    NodeLoad,
    PageCounts,
    PeakMemory,
    RoleName,
    SwitchRole,
)
from baton_common.scheduling.step_costs import StepWork
from model_engine.flights import MicroBatches
from model_engine.scheduling.scheduled_chunk import ScheduledChunk, work_of
from node_runtime.admission import RequestAdmission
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
        self._prefill_s, self._prefill_tokens, self._tokens_drafted = 0.0, 0, 0
        self._flights, self._landed_at = MicroBatches(self._engine), 0.0
        self._intake = RequestAdmission(role, vocabulary, self._fail)
        self.draining = threading.Event()

    @property
    def role_name(self) -> RoleName:
        return self.role.name

    @property
    def drained(self) -> bool:
        """A master hangs up on a draining node once it has taken its work away."""
        return self.draining.is_set() and not self.outbox.masters and not self._flights

    def run(self) -> None:
        plan: list[ScheduledChunk] = []
        while not self.drained:
            self.inbox.run_pending(wait=not plan)
            plan = self.step()

    def step(self) -> list[ScheduledChunk]:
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

    def handle(self, command: Command) -> None:
        match command:
            case Abort():
                self._intake.abort(command.attempt)
                self.outbox.heartbeat_due = True  # after a busy answer, the master waits for a fresh report
            case DropChoice():
                self._intake.drop(command)
            case EncoderInput():
                self.role.encodings.receive(command)
            case Migrate():
                while self._flights:  # a slot is of one position on all stages only when nothing is in flight
                    self._land()
                self.role.departures.start(command)
            case Drain():
                self.draining.set()
            case SwitchRole():
                self.role.name, self.outbox.heartbeat_due = command.role, True
                self.report()
            case Generate() if reason := self._objection_to(command):
                self._fail(AttemptFailed(command.attempt, reason))
            case Generate():
                self.outbox.add(AttemptQueued(command.attempt))
                self._intake.accept(command)

    def forget(self, master: str) -> None:
        """Frees the work of a master whose link is lost."""
        self.outbox.detach(master)
        for attempt in sorted(self.role.attempts() | self._intake.pending.keys()):
            if attempt.master == master:
                self._intake.abort(attempt)

    def load_for(self, master: str) -> NodeLoad:
        scheduler, duties, pending = self._engine.scheduler, self.role.duties, len(self._intake.pending)
        pages, (room_pages, room_sequences) = scheduler.blocks.pages, self.role.room_for(master)
        sequences = sum(map(len, scheduler.sequences.values()))
        return NodeLoad(
            PageCounts(pages.total, pages.free, pages.cached, pages.held),
            running=sequences + pending + sum(duty.lingering for duty in duties),
            waiting=sequences + pending - sum(1 + len(each.followers) for each in scheduler.running),
            transfers=sum(len(duty.transfers) for duty in duties),
            draining=self.draining.is_set(),
            room_pages=room_pages,
            room_sequences=room_sequences,
            speed=self._engine.step_times.speed,
            decode_s=scheduler.chunk_budget.decode_s,
            backlog_s=scheduler.waiting.backlog_s + self.role.encodings.backlog_s,
            prefill_s=self._prefill_s,
            tokens_computed=scheduler.tokens_computed,
            prefill_tokens=self._prefill_tokens,
            tokens_drafted=self._tokens_drafted,
            inputs_encoded=self.role.encodings.inputs_encoded,
            preemptions=scheduler.preemptions,
            rank_times=self._engine.rank_times(),
            peak_memory=self._peak_memory(),
        )

    def report(self) -> None:
        blocks = self._engine.scheduler.blocks
        self.outbox.flush(self.role.name, self.load_for, blocks.pages.index, blocks.slots.index)

    def note_time(self, work: StepWork, duration_s: float, steps: int = 1, overlap_s: float = 0.0) -> None:
        """In a pipeline, a step overlaps the one before it."""
        self._engine.step_times.record(work, duration_s)
        if work.prompt_tokens:
            self._prefill_tokens += steps * work.prompt_tokens
            self._prefill_s += steps * max(0.0, duration_s - overlap_s - self._engine.scheduler.chunk_budget.decode_s)

    def _land(self) -> list[ScheduledChunk]:
        plan, results, began_at = self._flights.land(on_progress=self._beat)
        for result in results:
            if isinstance(result, AttemptFailed):
                self._fail(result)
            else:
                self.outbox.add(result)
        for duty in self.role.duties:
            duty.after_step()
        self._tokens_drafted += sum(len(chunk.draft) for chunk in plan)
        overlap_s, self._landed_at = max(0.0, self._landed_at - began_at), self._clock()
        self.note_time(work_of(plan), self._landed_at - began_at, overlap_s=overlap_s)
        return plan

    def _fail(self, failure: AttemptFailed) -> None:
        self._intake.abort(failure.attempt)
        self.outbox.add(failure)

    def _objection_to(self, command: Generate) -> str | None:
        """The master checks these too. The kernels check no bounds, so the node does not rely on that."""
        answers = [choice.token_ids for choice in command.choices]
        length = len(command.prompt) + max(map(len, answers))
        needed = command.max_length if command.handoff is None else length + 1
        only_scored = length == needed == len(command.prompt) and command.logprobs_from is not None
        if not (command.prompt and (length < needed or only_scored) and needed <= self._engine.max_tokens):
            return f"a log of {length} tokens cannot grow to {needed} on this node"
        starts = [start for clip in command.media_items for start in clip.starts]
        if starts and (
            self._engine.encoder is None
            or starts != sorted(starts)
            or command.media_items[-1].end > len(command.prompt)
        ):
            return "its clips do not fit the model or the prompt"
        biased = [token_id for token_id, _ in command.sampling.logit_bias]
        for token_ids in (command.prompt, *answers, command.stop_ids, biased):
            if token_ids and not 0 <= min(token_ids) <= max(token_ids) < self._engine.vocab_size:
                return "a token id is outside the model's vocabulary"
        return None

    def _announce_starts(self, plan: list[ScheduledChunk]) -> None:
        for sequence in [chunk.sequence for chunk in plan if not chunk.sequence.started]:
            sequence.started = True
            self.outbox.add(AttemptStarted(sequence.attempt, sequence.computed))

    def _beat(self) -> None:
        if self.outbox.heartbeat_due:
            self.report()
