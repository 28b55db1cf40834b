"""The step loop of a node whose model embeds or reranks. It holds nothing between steps but its queue."""

import threading
from base64 import b64encode
from collections.abc import Callable

import numpy as np

from baton_common.protocol import messages
from baton_common.protocol.messages import AttemptFailed, NodeLoad, PageCounts, PeakMemory, PoolCommand, RoleName
from baton_common.scheduling.step_costs import StepWork
from model_engine.pooling.engine import PoolingEngine
from model_engine.pooling.queue import PoolingQueue
from node_runtime.inbox import IDLE_WAIT_S, StepLoopInbox
from node_runtime.link.outbox import ReportOutbox


class PoolingStepLoop:
    role_name: RoleName = "unified"

    def __init__(
        self,
        engine: PoolingEngine,
        inbox: StepLoopInbox,
        max_batches: int,
        clock: Callable[[], float],
        peak_memory: Callable[[], PeakMemory] = PeakMemory,
    ) -> None:
        """A master sends no more of a named key's batches once `max_batches` are here."""
        self.inbox, self.outbox, self.draining = inbox, ReportOutbox(), threading.Event()
        self._engine, self._max_batches, self._clock, self._peak_memory = engine, max_batches, clock, peak_memory
        self._queue = PoolingQueue()
        self._running: list[PoolCommand] = []
        self._tokens_computed, self._busy_s = 0, 0.0

    def run(self) -> None:
        """Returns once the node drains, and every master has hung up."""
        while not self.draining.is_set() or self.outbox.masters:
            self.inbox.run_pending(0.0 if self._queue else IDLE_WAIT_S)
            self._running = self._queue.take(self._engine.step_tokens, self._engine.step_texts, self._clock())
            if self._running:
                self._step()
            self._report()

    def handle(self, command: messages.Command) -> None:
        """A master sends no other commands to a node that transfers no KV and generates nothing."""
        match command:
            case PoolCommand() if problem := self._problem_with(command):
                self.outbox.add(AttemptFailed(command.attempt, problem))
            case PoolCommand():
                self._queue.add(command, self._clock())
                self.outbox.add(messages.AttemptQueued(command.attempt))
            case messages.AbortCommand():
                self._queue.discard(command.attempt)
            case messages.DrainCommand():
                self.draining.set()

    def forget(self, master: str) -> None:
        self.outbox.detach(master)
        for attempt in self._queue.attempts:
            if attempt.master == master:
                self._queue.discard(attempt)

    def load_for(self, master: str) -> NodeLoad:
        """A batch counts as a sequence. One that waits holds no pages, so each has room for as many as there are."""
        batches, pages, costs = len(self._queue) + len(self._running), self._engine.pages, self._engine.step_times.costs
        room = max(0, self._max_batches - batches)
        return NodeLoad(
            PageCounts(pages, pages, 0, 0),
            running=batches,
            waiting=len(self._queue),
            draining=self.draining.is_set(),
            room_pages=room * pages,
            room_sequences=room,
            costs=costs,
            backlog_s=(self._queue.tokens + sum(each.tokens for each in self._running)) * costs.prompt_token_s,
            prefill_s=self._busy_s,
            tokens_computed=self._tokens_computed,
            prefill_tokens=self._tokens_computed,
            peak_memory=self._peak_memory(),
        )

    def _step(self) -> None:
        for command in self._running:
            self.outbox.add(messages.AttemptStarted(command.attempt))
        self._report()
        texts, began_at = [text for command in self._running for text in command.texts], self._clock()
        vectors = self._engine.run(texts, self._report_if_heartbeat_due)
        for command in self._running:
            own, vectors = np.split(vectors, [len(command.texts)])
            if np.isfinite(own).all():
                data = b64encode(own.astype("<f4").tobytes()).decode()
                self.outbox.add(messages.PooledVectors(command.attempt, data))
            else:
                self.outbox.add(AttemptFailed(command.attempt, "the model produced numbers that are not finite"))
        lengths, step_s = [len(text.token_ids) for text in texts], self._clock() - began_at
        self._engine.step_times.record(StepWork(1, sum(lengths), sum(each * each // 2 for each in lengths)), step_s)
        self._tokens_computed += sum(lengths)
        self._busy_s += step_s
        self._running = []

    def _problem_with(self, command: PoolCommand) -> str | None:
        """The master checks too, but the kernels check no bounds at all."""
        if command.tokens > self._engine.max_tokens:
            return f"the texts have {command.tokens} tokens, and this node takes {self._engine.max_tokens}"
        for text in command.texts:
            if text.pooled_from >= len(text.token_ids):
                return "a text has no token to pool"
            if not 0 <= min(text.token_ids) <= max(text.token_ids) < self._engine.vocab_size:
                return "a token id is outside the model's vocabulary"
        return None

    def _report(self) -> None:
        self.outbox.flush(self.role_name, self.load_for)

    def _report_if_heartbeat_due(self) -> None:
        if self.outbox.heartbeat_due:
            self._report()
