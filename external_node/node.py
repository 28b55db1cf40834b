"""Runs the masters' commands on one external engine. There is no step loop: all work is tasks on one event loop."""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from itertools import count

from baton_common.grammars import compile_grammar
from baton_common.protocol import messages
from baton_common.protocol.messages import Attempt, AttemptQueued, GenerateCommand, NodeLoad, PageCounts, RoleName
from baton_common.scheduling.step_costs import StepCosts
from baton_common.settings import NodeSettings
from external_node.attempt_task import ExternalAttemptTask, ExternalWorkTally
from external_node.choice_generator import ExternalChoiceRunner
from external_node.concurrency_limit import ConcurrencyQueueKey, ExternalConcurrencyLimit
from external_node.engine import ExternalEngine
from external_node.engine_client import ExternalEngineLost
from external_node.prefix_tracker import ExternalPrefixTracker
from node_runtime.inbox import StepLoopInbox
from node_runtime.link.outbox import ReportOutbox

_CACHED_GRAMMARS = 32
_REPORT_DELAY_S = 0.01


class _EventLoopInbox(StepLoopInbox):
    def __init__(self, run: Callable[[Callable[[], object]], None]) -> None:
        self._loop, self._run = asyncio.get_running_loop(), run

    def post(self, task: Callable[[], object]) -> None:
        self._loop.call_soon_threadsafe(self._run, task)


class ExternalNode:
    role_name: RoleName = "unified"

    def __init__(
        self, engine: ExternalEngine, settings: NodeSettings, vocab_size: int, draining: asyncio.Event
    ) -> None:
        self.inbox: StepLoopInbox = _EventLoopInbox(self._run_task)
        self.outbox, self.draining = ReportOutbox(), draining
        self._engine, self._settings, self._vocab_size = engine, settings, vocab_size
        slots, kv_tokens = engine.capabilities.slots, engine.capabilities.kv_tokens
        self.max_sequences = min(settings.max_num_seqs, slots or settings.max_num_seqs)
        self._total_pages = self._pages_for(kv_tokens)
        self._slots = ExternalConcurrencyLimit(self.max_sequences, kv_tokens if slots else None, settings.page_size)
        self._prefixes = ExternalPrefixTracker(0 if settings.no_prefix_cache else self._total_pages)
        self._compile = lru_cache(_CACHED_GRAMMARS)(partial(compile_grammar, vocabulary=engine.adapter.vocabulary))
        self._totals = ExternalWorkTally()
        self._attempts: dict[Attempt, tuple[ExternalAttemptTask, asyncio.Task[None]]] = {}
        self._arrivals = count()
        self._next_report: asyncio.TimerHandle | None = None
        self._unreported = 0
        self._failure: asyncio.Future[BaseException] = asyncio.Future()

    async def run(self) -> None:
        """Waits until the node fails, and then raises `ExternalEngineLost` or the error that crashed a task."""
        try:
            raise await self._failure
        finally:
            tasks = [task for _, task in self._attempts.values()]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def handle(self, command: messages.Command) -> None:
        """A master sends no other commands to a node that transfers no KV and takes no media."""
        match command:
            case GenerateCommand():
                self._accept(command)
            case messages.AbortCommand() if command.attempt in self._attempts:
                self._attempts[command.attempt][1].cancel()
            case messages.DropChoiceCommand() if command.attempt in self._attempts:
                self._attempts[command.attempt][0].drop(command.choice)
            case messages.DrainCommand():
                self.draining.set()

    def forget(self, master: str) -> None:
        self.outbox.detach(master)
        for attempt, (_, task) in self._attempts.items():
            if attempt.master == master:
                task.cancel()
        if self._engine.is_silent:
            self._fail(ExternalEngineLost("it stopped responding"))

    def load_for(self, master: str) -> NodeLoad:
        """The page counts are an estimate, since the engine does not report how its KV cache is used."""
        totals, admitted, total = self._totals, self._slots.running, self._total_pages
        held = min(total, sum(self._pages_for(len(choice)) for choice in admitted))
        cached = min(total - held, len(self._prefixes))
        running = sum(len(attempt_task.open_choices) for attempt_task, _ in self._attempts.values())
        return NodeLoad(
            PageCounts(total, total - held - cached, cached, held),
            running=running,
            waiting=max(0, running - len(admitted)),
            draining=self.draining.is_set(),
            decode_s=StepCosts().decode_s(len(admitted), 0),
            tokens_computed=totals.prefill_tokens + totals.decode_tokens,
            prefill_tokens=totals.prefill_tokens,
            preemptions=totals.preemptions,
            peak_memory=self._engine.peak_memory(),
        )

    def _accept(self, command: GenerateCommand) -> None:
        if self._failure.done():
            return
        if self._settings.no_prefix_cache:  # the engine's cache stays on, for this attempt's own later requests
            command = replace(command, cache_salt=secrets.token_hex(16))
        position = ConcurrencyQueueKey(command.scheduling.priority, next(self._arrivals))
        attempt_task = ExternalAttemptTask(
            command, position, self._engine, self._slots, self._prefixes, self._totals, self._generators, self._emit
        )
        self._attempts[command.attempt] = attempt_task, (task := asyncio.create_task(attempt_task.run()))
        task.add_done_callback(partial(self._finish, command.attempt))
        self._emit(AttemptQueued(command.attempt))

    def _generators(self, command: GenerateCommand) -> list[ExternalChoiceRunner]:
        matcher = None if command.sampling.grammar is None else self._compile(command.sampling.grammar)
        return [ExternalChoiceRunner(command, choice, matcher, self._vocab_size) for choice in command.choices]

    def _finish(self, attempt: Attempt, task: asyncio.Task[None]) -> None:
        self._attempts.pop(attempt, None)
        if not task.cancelled() and (error := task.exception()):
            self._fail(error)
        self._report_soon()

    def _run_task(self, task: Callable[[], object]) -> None:
        try:
            task()
        except Exception as error:
            self._fail(error)
        self._report_soon()

    def _fail(self, error: BaseException) -> None:
        if not self._failure.done():
            self._failure.set_result(error)

    def _emit(self, event: messages.Event) -> None:
        """Gathers a step's tokens, which arrive one by one. A report for each would cost the engine 5% of two cores."""
        self.outbox.add(event)
        self._unreported += 1
        self._report_soon(0 if self._unreported >= len(self._slots.running) else _REPORT_DELAY_S)

    def _report_soon(self, delay_s: float = 0) -> None:
        if self._next_report and not delay_s:
            self._next_report.cancel()
        if not (self._next_report and delay_s):
            self._next_report = asyncio.get_running_loop().call_later(delay_s, self._report)

    def _report(self) -> None:
        """Sends nothing while the engine is silent, so that a master times out a node whose engine is frozen."""
        self._next_report, self._unreported = None, 0
        if not self._engine.is_silent:
            self.outbox.flush(self.role_name, self.load_for, self._prefixes)

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._settings.page_size)
