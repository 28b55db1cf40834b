"""Runs many requests at once, and retries them through a full queue or a server's restart."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from baton.client.errors import BatonError, TransientError

T = TypeVar("T")

RETRY_TIMEOUT_S = 120.0

_MAX_IN_FLIGHT = 128  # each takes a file descriptor, of which macOS allows 256
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1.0, 8.0
# The master is alive, so these are retried without a time limit.
_BUSY = "queue_full", "too_many_connections", "rate_limit_exceeded"


class ClientRetrier:
    """Gives a job up once it has paused for `timeout_s` in all, and no other job has been answered meanwhile.

    The time that an attempt takes does not count, so a long answer may be cut by one restart and then by another.
    """

    def __init__(
        self, timeout_s: float = RETRY_TIMEOUT_S, on_outage: Callable[[BatonError], None] = lambda _: None
    ) -> None:
        self._timeout_s = timeout_s
        self._on_outage = on_outage
        self._answers = 0
        self._in_outage = self._has_given_up = False  # since the last answer

    async def run(self, job: Callable[[], Awaitable[T]]) -> T:
        backoff_s, left_s, answers_seen = _FIRST_PAUSE_S, self._timeout_s, self._answers
        while True:
            try:
                result = await job()
                break
            except TransientError as error:
                if answers_seen != self._answers:
                    left_s, answers_seen = self._timeout_s, self._answers
                pause_s = min(max(backoff_s, error.retry_after_s), self._timeout_s)
                if error.code not in _BUSY:
                    if left_s <= 0 or self._has_given_up:  # later jobs must not wait out the same outage
                        self._has_given_up = True
                        raise
                    if not self._in_outage:
                        self._in_outage = True
                        self._on_outage(error)
                    pause_s = min(pause_s, left_s)
                    left_s -= pause_s
            await asyncio.sleep(pause_s)
            backoff_s = min(2 * backoff_s, _LONGEST_PAUSE_S)
        self._answers += 1
        self._in_outage = self._has_given_up = False
        return result


async def run_all(
    jobs: Iterable[Callable[[], Awaitable[T]]], retrier: ClientRetrier, on_end: Callable[[int, T | BatonError], None]
) -> None:
    """`on_end` gets a job's index and outcome the moment that it ends. If it raises, the other jobs are cancelled."""
    remaining = enumerate(jobs)

    async def work() -> None:
        for index, job in remaining:
            try:
                outcome: T | BatonError = await retrier.run(job)
            except BatonError as error:
                outcome = error
            on_end(index, outcome)

    workers = [asyncio.create_task(work()) for _ in range(_MAX_IN_FLIGHT)]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
        await asyncio.gather(*workers, return_exceptions=True)
