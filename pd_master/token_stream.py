"""What the nodes add to one request's logs, on its way to the client.

A client that falls far behind has its logs taken off the nodes until it has caught up. That bounds the
memory that it holds here, frees its pages for others, and loses nothing: a log can always be continued.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import TypeAlias

from common.messages import PromptScores, Token
from pd_master.actions import Deliver
from pd_master.errors import RequestError
from pd_master.generation import Generation
from pd_master.token_log import TokenLog

MAX_UNREAD_TOKENS = 8192
_BURST_TOKENS = 32

Arrival: TypeAlias = tuple[TokenLog, Token | PromptScores, str, float]  # with the node that made it, and when it came


class TokenStream:
    def __init__(self, generations: list[Generation], resume: Callable[[list[Generation]], None]) -> None:
        self.generations = {generation.log: generation for generation in generations}
        self._resume = resume
        self._deliveries: deque[tuple[Deliver, float]] = deque()
        self._news: asyncio.Future[None] | None = None
        self._unread_tokens = 0
        self._paused = False

    def put(self, delivery: Deliver) -> list[Generation]:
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


def _size(delivery: Deliver) -> int:
    return len(delivery.item.scores) if isinstance(delivery.item, PromptScores) else 1
