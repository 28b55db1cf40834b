"""Sends each load to each target, open loop: a request goes out on time even if earlier ones are still running.

The targets take turns in random order, so that a drift in the machine's speed affects them all alike.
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
from baton.bench.target import BenchRequestResult, BenchTarget
from baton.bench.workload import BenchRequest
from baton.terminal.text import one_line
from baton_common.net.listeners import raise_open_files_limit
from baton_common.scheduling.slo import SloLimits


async def send_round(
    target: BenchTarget,
    requests: list[BenchRequest],
    concurrency: int | None,
    on_end: Callable[[BenchRequestResult], None],
) -> BenchRound:
    """Sends one round. With `concurrency`, the loop is closed: at most that many requests run at once."""
    raise_open_files_limit()
    slots, salt, began_at = asyncio.Semaphore(concurrency or len(requests)), secrets.token_hex(8), perf_counter()

    async def send_one(request: BenchRequest) -> BenchRequestResult:
        async with slots:
            prompt = target.form.prompt_for(request, salt)
            send_lag_s = 0.0 if concurrency else perf_counter() - began_at - request.at_s
            timing = await target.send(request, prompt)
        timing.send_lag_s = max(0.0, send_lag_s)
        on_end(timing)
        return timing

    tasks = []
    async with asyncio.TaskGroup() as group:
        for request in requests:
            await asyncio.sleep(began_at + request.at_s - perf_counter())
            tasks.append(group.create_task(send_one(request)))
    return BenchRound([task.result() for task in tasks], perf_counter() - began_at)


class BenchRun:
    def __init__(self, targets: list[BenchTarget], loads: dict[float | None, list[BenchRequest]]) -> None:
        self._targets = targets
        self._loads = loads  # by rate
        self._rounds = defaultdict[tuple[BenchTarget, float | None], list[BenchRound]](list)

    async def run(self, model: str | None, rounds: int, concurrency: int | None) -> None:
        for target in self._targets:
            await target.warm_up(model)
        columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
        label, failures = TextColumn("{task.description}", markup=False), TextColumn("{task.fields[failed]} failed")
        with Progress(label, *columns, failures, console=Console(stderr=True), refresh_per_second=2) as progress:
            total = rounds * len(self._targets) * sum(map(len, self._loads.values()))
            task = progress.add_task("", total=total, failed=0)

            def count(timing: BenchRequestResult) -> None:
                progress.update(task, advance=1, failed=progress.tasks[0].fields["failed"] + bool(timing.error))

            for rate, requests in list(self._loads.items()) * rounds:
                for target in random.sample(self._targets, len(self._targets)):
                    progress.update(task, description=one_line(target.name) + (f" at {rate:g}/s" if rate else ""))
                    self._rounds[target, rate].append(await send_round(target, requests, concurrency, count))

    def summaries(self, limits: SloLimits) -> list[Summary]:
        """One summary for each target and rate, over the rounds that have finished."""
        pairs = [(target, rate) for rate in self._loads for target in self._targets]
        return [summarize(*pair, self._rounds[pair], limits) for pair in pairs if self._rounds[pair]]
