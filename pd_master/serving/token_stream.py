"""What the nodes add to one request's logs, on its way to the client.

A client that falls far behind has its logs taken off the nodes until it has caught up. That bounds the
memory that it holds here, frees its pages for others, and loses nothing: a log can always be continued.

Lets the master read before it writes.

Waking a stream and writing to its client cost more than a token does. So the streams are woken once no more reports
are coming in. That is at once while the master keeps up. If it falls behind, each write carries several tokens, and it
catches up.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import TypeAlias

from baton_common.protocol.messages import PromptLogprobs, Token
from pd_master.errors import RequestError
from pd_master.scheduling.actions import DeliverOutput
from pd_master.scheduling.generation import Generation
from pd_master.scheduling.token_log import TokenLog

MAX_UNREAD_TOKENS = 8192
_BURST_TOKENS = 32

Arrival: TypeAlias = tuple[TokenLog, Token | PromptLogprobs, str, float]  # with the node that made it, and when it came
_QUIET_TURNS = 4  # of the event loop, in which a report that waits in a socket reaches the dispatcher
_LONGEST_HOLD_S = 0.1


class TokenStream:
    def __init__(self, generations: list[Generation], resume: Callable[[list[Generation]], None]) -> None:
        self.generations = {generation.log: generation for generation in generations}
        self._resume = resume
        self._deliveries: deque[tuple[DeliverOutput, float]] = deque()
        self._news: asyncio.Future[None] | None = None
        self._unread_tokens = 0
        self._paused = False

    def put(self, delivery: DeliverOutput) -> list[Generation]:
        """Returns the logs that must now be paused."""
        self._deliveries.append((delivery, monotonic()))
        self._unread_tokens += _size(delivery)
        if self._paused or self._unread_tokens <= MAX_UNREAD_TOKENS:
            return []
        self._paused = True
        return list(self.generations.values())

    def wake(self) -> None:
        if self._deliveries and self._news is not None and not self._news.done():
            self._news.set_result(None)

    async def take(self) -> list[Arrival]:
        """What has come meanwhile, or else what has at the next `wake`. An error waits for its turn."""
        if self._paused and not self._deliveries:
            self._paused = False
            self._resume(list(self.generations.values()))
        if not self._deliveries:
            self._news = asyncio.get_running_loop().create_future()
            await self._news
        arrivals: list[Arrival] = []
        tokens = 0
        while self._deliveries and tokens < _BURST_TOKENS:
            delivery, at = self._deliveries[0]
            if isinstance(delivery.item, RequestError):
                if not arrivals:
                    raise delivery.item
                break
            self._deliveries.popleft()
            arrivals.append((delivery.generation.log, delivery.item, delivery.node_id, at))
            tokens += _size(delivery)
        self._unread_tokens -= tokens
        return arrivals


def _size(delivery: DeliverOutput) -> int:
    return len(delivery.item.entries) if isinstance(delivery.item, PromptLogprobs) else 1


class OutputBatcher:
    def __init__(self) -> None:
        self._streams: dict[TokenStream, None] = {}
        self._quiet_turns = 0
        self._due_at = 0.0

    def note(self, stream: TokenStream) -> None:
        if not self._streams:
            self._due_at = monotonic() + _LONGEST_HOLD_S
            asyncio.get_running_loop().call_soon(self._take_turn)
        self._streams[stream] = None
        self._quiet_turns = 0

    def _take_turn(self) -> None:
        self._quiet_turns += 1
        if self._quiet_turns < _QUIET_TURNS and monotonic() < self._due_at:
            asyncio.get_running_loop().call_soon(self._take_turn)
            return
        for stream in self._streams:
            stream.wake()
        self._streams.clear()
