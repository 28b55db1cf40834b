"""Obeys the masters with one engine. It has no step loop: everything is a task on one event loop."""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from itertools import count

from baton_common.grammars import compile_grammar
from baton_common.protocol.messages import (
    Abort,
    Attempt,
    AttemptQueued,
    Command,
    Drain,
    DropChoice,
    Event,
    Generate,
    NodeLoad,
    PageCounts,
    RoleName,
)
from baton_common.scheduling.step_costs import StepCosts
from baton_common.settings import NodeSettings
from external_node.attempt_task import AttemptTask, Workshop
from external_node.concurrency_limit import ConcurrencyLimit
from external_node.engine import ExternalEngine
from external_node.engine_client import EngineLost
from external_node.prefix_tracker import PrefixTracker
from node_runtime.inbox import Inbox
from node_runtime.link.outbox import Outbox

_CACHED_GRAMMARS = 32
_GATHER_S = 0.01


class _LoopInbox(Inbox):
    def __init__(self, run: Callable[[Callable[[], object]], None]) -> None:
        self._loop, self._run = asyncio.get_running_loop(), run

    def post(self, task: Callable[[], object]) -> None:
        self._loop.call_soon_threadsafe(self._run, task)


class ExternalNode:
    role_name: RoleName = "unified"

    def __init__(
        self, engine: ExternalEngine, settings: NodeSettings, vocab_size: int, draining: asyncio.Event
    ) -> None:
        self.inbox: Inbox = _LoopInbox(self._run_task)
        self.outbox, self.draining = Outbox(), draining
        traits, self._settings = engine.traits, settings
        self.max_sequences = min(settings.max_num_seqs, traits.seats or settings.max_num_seqs)
        self._total_pages = self._pages_for(traits.kv_tokens)
        self._shop = Workshop(
            engine,
            ConcurrencyLimit(self.max_sequences, traits.kv_tokens if traits.seats else None, settings.page_size),
            PrefixTracker(0 if settings.no_prefix_cache else self._total_pages),
            vocab_size,
            lru_cache(_CACHED_GRAMMARS)(partial(compile_grammar, vocabulary=engine.adapter.vocabulary)),
            self._tell,
        )
        self._jobs: dict[Attempt, tuple[AttemptTask, asyncio.Task[None]]] = {}
        self._job_numbers = count()
        self._next_report: asyncio.TimerHandle | None = None
        self._untold = 0
        self._trouble: asyncio.Future[BaseException] = asyncio.Future()

    async def run(self) -> None:
        """Raises `EngineLost`, or whatever has crashed."""
        try:
            raise await self._trouble
        finally:
            tasks = [task for _, task in self._jobs.values()]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def handle(self, order: Command) -> None:
        """A master sends no other orders to a node that moves no KV and takes no media."""
        match order:
            case Generate():
                self._accept(order)
            case Abort() if order.attempt in self._jobs:
                self._jobs[order.attempt][1].cancel()
            case DropChoice() if order.attempt in self._jobs:
                self._jobs[order.attempt][0].drop(order.choice)
            case Drain():
                self.draining.set()

    def forget(self, master: str) -> None:
        self.outbox.detach(master)
        for attempt, (_, task) in self._jobs.items():
            if attempt.master == master:
                task.cancel()
        if self._shop.engine.is_silent:
            self._stop(EngineLost("it fell silent"))

    def load_for(self, master: str) -> NodeLoad:
        """The pages are an estimate. The engine has its own, and does not say how they are used."""
        shop, seated, total = self._shop, self._shop.seats.seated, self._total_pages
        held = min(total, sum(self._pages_for(len(writer)) for writer in seated))
        cached = min(total - held, len(shop.recall))
        running = sum(len(job.open) for job, _ in self._jobs.values())
        return NodeLoad(
            PageCounts(total, total - held - cached, cached, held),
            running=running,
            waiting=max(0, running - len(seated)),
            draining=self.draining.is_set(),
            decode_s=StepCosts().decode_s(len(seated), 0),
            tokens_computed=shop.prefill_tokens + shop.decode_tokens,
            prefill_tokens=shop.prefill_tokens,
            preemptions=shop.preemptions,
            peak_memory=shop.engine.peak_memory(),
        )

    def _accept(self, order: Generate) -> None:
        if self._trouble.done():
            return
        if self._settings.no_prefix_cache:  # the answer's own legs still need the cache
            order = replace(order, cache_salt=secrets.token_hex(16))
        job = AttemptTask(order, next(self._job_numbers), self._shop)
        self._jobs[order.attempt] = job, (task := asyncio.create_task(job.run()))
        task.add_done_callback(partial(self._finish, order.attempt))
        self._tell(AttemptQueued(order.attempt))

    def _finish(self, attempt: Attempt, task: asyncio.Task[None]) -> None:
        self._jobs.pop(attempt, None)
        if not task.cancelled() and (error := task.exception()):
            self._stop(error)
        self._report_soon()

    def _run_task(self, task: Callable[[], object]) -> None:
        try:
            task()
        except Exception as error:
            self._stop(error)
        self._report_soon()

    def _stop(self, error: BaseException) -> None:
        if not self._trouble.done():
            self._trouble.set_result(error)

    def _tell(self, event: Event) -> None:
        """The tokens of one step come singly. A report for each would take a twentieth of two cores from the engine."""
        self.outbox.add(event)
        self._untold += 1
        self._report_soon(0 if self._untold >= len(self._shop.seats.seated) else _GATHER_S)

    def _report_soon(self, delay_s: float = 0) -> None:
        if self._next_report and not delay_s:
            self._next_report.cancel()
        if not (self._next_report and delay_s):
            self._next_report = asyncio.get_running_loop().call_later(delay_s, self._report)

    def _report(self) -> None:
        """The node is as silent as its engine, so that a master gives up a frozen one."""
        self._next_report, self._untold = None, 0
        if not self._shop.engine.is_silent:
            self.outbox.flush(self.role_name, self.load_for, self._shop.recall)

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._settings.page_size)
