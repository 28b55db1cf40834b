"""Buffers a request's output tokens between the dispatcher and the task that writes to its client.

A client that falls far behind has its generations paused until it has caught up. That backpressure bounds the memory
that it holds here, frees its KV pages for others, and loses nothing, since a token log can always be continued.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import TypeAlias

from baton_common.protocol.messages import PooledVectors, PromptLogprobs, SampledToken
from pd_master.errors import RequestError
from pd_master.scheduling.actions import DeliverOutput
from pd_master.scheduling.generation import DispatchState
from pd_master.scheduling.token_log import TokenLog

MAX_UNREAD_TOKENS = 8192
_MAX_TAKE_TOKENS = 32
_QUIET_TURNS = 4  # a report that waits in a socket reaches the dispatcher within this many turns of the event loop
_LONGEST_HOLD_S = 0.1

# With its node's id and arrival time.
ReceivedOutput: TypeAlias = tuple[TokenLog, SampledToken | PromptLogprobs | PooledVectors, str, float]


class TokenStream:
    def __init__(self, generations: list[DispatchState], resume: Callable[[list[DispatchState]], None]) -> None:
        self.generations = {generation.log: generation for generation in generations}
        self._resume = resume
        self._deliveries: deque[tuple[DeliverOutput, float]] = deque()
        self._wakeup: asyncio.Future[None] | None = None
        self._unread_tokens = 0
        self._paused = False

    def put(self, delivery: DeliverOutput) -> list[DispatchState]:
        """Buffers the output, and returns the generations that must now be paused."""
        self._deliveries.append((delivery, monotonic()))
        self._unread_tokens += _token_count(delivery)
        if self._paused or self._unread_tokens <= MAX_UNREAD_TOKENS:
            return []
        self._paused = True
        return list(self.generations.values())

    def wake(self) -> None:
        if self._deliveries and self._wakeup is not None and not self._wakeup.done():
            self._wakeup.set_result(None)

    async def take(self) -> list[ReceivedOutput]:
        """Returns buffered outputs, or waits for `wake` if there are none. An error is raised after earlier outputs."""
        if self._paused and not self._deliveries:
            self._paused = False
            self._resume(list(self.generations.values()))
        if not self._deliveries:
            self._wakeup = asyncio.get_running_loop().create_future()
            await self._wakeup
        outputs: list[ReceivedOutput] = []
        tokens = 0
        while self._deliveries and tokens < _MAX_TAKE_TOKENS:
            delivery, at = self._deliveries[0]
            if isinstance(delivery.item, RequestError):
                if not outputs:
                    raise delivery.item
                break
            self._deliveries.popleft()
            outputs.append((delivery.generation.log, delivery.item, delivery.node_id, at))
            tokens += _token_count(delivery)
        self._unread_tokens -= tokens
        return outputs


def _token_count(delivery: DeliverOutput) -> int:
    return len(delivery.item.entries) if isinstance(delivery.item, PromptLogprobs) else 1


class StreamWakeBatcher:
    """Wakes streams only once no more node reports are coming in, since a wake-up and a write cost more than a token.

    While the master keeps up, that is at once. If it falls behind, each write carries several tokens, so it catches up.
    """

    def __init__(self) -> None:
        self._streams: dict[TokenStream, None] = {}
        self._quiet_turns = 0
        self._due_at = 0.0

    def schedule_wake(self, stream: TokenStream) -> None:
        if not self._streams:
            self._due_at = monotonic() + _LONGEST_HOLD_S
            asyncio.get_running_loop().call_soon(self._wake_if_quiet)
        self._streams[stream] = None
        self._quiet_turns = 0

    def _wake_if_quiet(self) -> None:
        self._quiet_turns += 1
        if self._quiet_turns < _QUIET_TURNS and monotonic() < self._due_at:
            asyncio.get_running_loop().call_soon(self._wake_if_quiet)
            return
        for stream in self._streams:
            stream.wake()
        self._streams.clear()
