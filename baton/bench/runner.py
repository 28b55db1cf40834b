"""Sends a load. Each request goes at its time, whatever has become of the earlier ones.

Every load on every subject. They take turns, so that a drift in the machine's speed falls on each alike.
"""

import asyncio
import random
import secrets
from collections import defaultdict
from collections.abc import Callable
from time import perf_counter

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from baton.bench.summary import BenchRound, Summary, summarize
from baton.bench.target import BenchTarget, RequestTiming
from baton.bench.workload import BenchRequest
from baton.terminal.text import one_line
from baton_common.net.listeners import raise_open_files_limit
from baton_common.scheduling.slo import SloLimits


async def send(
    subject: BenchTarget, requests: list[BenchRequest], concurrency: int | None, on_end: Callable[[RequestTiming], None]
) -> BenchRound:
    """With `concurrency`, a request waits for one of that many places instead."""
    raise_open_files_limit()
    places, salt, began_at = asyncio.Semaphore(concurrency or len(requests)), secrets.token_hex(8), perf_counter()

    async def one(request: BenchRequest) -> RequestTiming:
        async with places:
            prompt = subject.form.prompt_for(request, salt)
            late_s = 0.0 if concurrency else perf_counter() - began_at - request.at_s
            timing = await subject.time(request, prompt)
        timing.late_s = max(0.0, late_s)
        on_end(timing)
        return timing

    tasks = []
    async with asyncio.TaskGroup() as group:
        for request in requests:
            await asyncio.sleep(began_at + request.at_s - perf_counter())
            tasks.append(group.create_task(one(request)))
    return BenchRound([task.result() for task in tasks], perf_counter() - began_at)


class BenchRun:
    def __init__(self, subjects: list[BenchTarget], loads: dict[float | None, list[BenchRequest]]) -> None:
        self._subjects = subjects
        self._loads = loads  # by rate
        self._rounds = defaultdict[tuple[BenchTarget, float | None], list[BenchRound]](list)

    async def run(self, model: str | None, rounds: int, concurrency: int | None) -> None:
        for subject in self._subjects:
            await subject.warm_up(model)
        columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
        label, failures = TextColumn("{task.description}", markup=False), TextColumn("{task.fields[failed]} failed")
        with Progress(label, *columns, failures, console=Console(stderr=True), refresh_per_second=2) as progress:
            total = rounds * len(self._subjects) * sum(map(len, self._loads.values()))
            task = progress.add_task("", total=total, failed=0)

            def count(timing: RequestTiming) -> None:
                progress.update(task, advance=1, failed=progress.tasks[0].fields["failed"] + bool(timing.error))

            for rate, requests in list(self._loads.items()) * rounds:
                for subject in random.sample(self._subjects, len(self._subjects)):
                    progress.update(task, description=one_line(subject.name) + (f" at {rate:g}/s" if rate else ""))
                    self._rounds[subject, rate].append(await send(subject, requests, concurrency, count))

    def summaries(self, limits: SloLimits) -> list[Summary]:
        """Of the rounds that have ended."""
        pairs = [(subject, rate) for rate in self._loads for subject in self._subjects]
        return [summarize(*pair, self._rounds[pair], limits) for pair in pairs if self._rounds[pair]]
