"""Many requests at once, with their results in order."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from typing import TypeVar

from baton.client.errors import BatonError

T = TypeVar("T")

_IN_FLIGHT = 128  # each takes a file descriptor, of which macOS allows 256
_AHEAD = 4096  # results that may wait for a slow one before them
_FIRST_RETRY_S, _LONGEST_RETRY_S = 1.0, 8.0


async def in_order(jobs: Iterable[Callable[[], Awaitable[T]]]) -> AsyncGenerator[T | BatonError]:
    """A job that finds the master's queue full is tried again, and any other error takes its result's place."""
    places, pending = asyncio.Semaphore(_IN_FLIGHT), deque[asyncio.Task[T | BatonError]]()

    async def run(job: Callable[[], Awaitable[T]]) -> T | BatonError:
        async with places:
            retry_s = _FIRST_RETRY_S
            while True:
                try:
                    return await job()
                except BatonError as error:
                    if error.code != "queue_full":
                        return error
                await asyncio.sleep(retry_s)
                retry_s = min(2 * retry_s, _LONGEST_RETRY_S)

    try:
        for job in jobs:
            pending.append(asyncio.create_task(run(job)))
            if len(pending) == _AHEAD:
                yield await pending.popleft()
        while pending:
            yield await pending.popleft()
    finally:
        for task in pending:
            task.cancel()
        await asyncio.gather(*pending, return_exceptions=True)
