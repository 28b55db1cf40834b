"""The order in which a node computes the batches of texts that it has been sent.

The more urgent priority goes first. Within one, requests share the node by self-clocked fair queueing (Golestani,
1994): a clock counts tokens, and a batch is due once its request would have had that many to itself. So a search's one
query does not wait behind the thousands of passages of an import. So that none starves, the oldest batch gets a share
of the steps once it is overdue.
"""

from bisect import bisect_left, insort
from itertools import count
from typing import NamedTuple

from baton_common.protocol.messages import Attempt, PoolCommand
from baton_common.scheduling.slo import OVERDUE_TURN


class _QueuedBatch(NamedTuple):
    priority: int
    due_tokens: int
    number: int
    overdue_at: float
    command: PoolCommand


class PoolingQueue:
    def __init__(self) -> None:
        self.tokens = 0
        self._by_attempt: dict[Attempt, _QueuedBatch] = {}  # in order of arrival
        self._sorted: list[_QueuedBatch] = []
        self._numbers = count()
        self._clock_tokens = self._steps = 0

    def __len__(self) -> int:
        return len(self._sorted)

    @property
    def attempts(self) -> list[Attempt]:
        return list(self._by_attempt)

    def add(self, command: PoolCommand, now: float) -> None:
        self.discard(command.attempt)
        params, due_tokens = command.scheduling, self._clock_tokens + command.tokens_before + command.tokens
        overdue_at = now - params.waited_s + params.limits.overdue_s
        batch = _QueuedBatch(params.priority, due_tokens, next(self._numbers), overdue_at, command)
        self._by_attempt[command.attempt] = batch
        insort(self._sorted, batch)
        self.tokens += command.tokens

    def discard(self, attempt: Attempt) -> None:
        if batch := self._by_attempt.pop(attempt, None):
            del self._sorted[bisect_left(self._sorted, batch)]
            self.tokens -= batch.command.tokens

    def take(self, max_tokens: int, max_texts: int, now: float) -> list[PoolCommand]:
        """Removes the batches of the next step. The first is taken whatever its size."""
        taken: list[PoolCommand] = []
        self._steps += 1
        while self._sorted:
            batch, oldest = self._sorted[0], next(iter(self._by_attempt.values()))
            if not taken and self._steps % OVERDUE_TURN == 0 and now > oldest.overdue_at:
                batch = oldest
            max_tokens, max_texts = max_tokens - batch.command.tokens, max_texts - len(batch.command.texts)
            if taken and min(max_tokens, max_texts) < 0:
                break
            if batch is self._sorted[0]:
                self._clock_tokens = max(self._clock_tokens, batch.due_tokens)
            self.discard(batch.command.attempt)
            taken.append(batch.command)
        return taken
