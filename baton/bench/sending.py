"""Sends a load. Each request goes at its time, whatever has become of the earlier ones."""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter

from baton.bench.subject import Subject, Timing
from baton.bench.workload import Request
from common.open_files import raise_open_files_limit


@dataclass(frozen=True)
class Round:
    timings: list[Timing]
    duration_s: float  # from the first request's start to the last one's end


async def send(
    subject: Subject, requests: list[Request], concurrency: int | None, on_end: Callable[[Timing], None]
) -> Round:
    """With `concurrency`, a request waits for one of that many places instead."""
    raise_open_files_limit()
    places, salt, began_at = asyncio.Semaphore(concurrency or len(requests)), secrets.token_hex(8), perf_counter()

    async def one(request: Request) -> Timing:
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
    return Round([task.result() for task in tasks], perf_counter() - began_at)
