"""What the nodes add to one request's logs, on its way to the client.

A client that falls far behind has its logs taken off the nodes until it has caught up. That bounds the
memory that it holds here, frees its pages for others, and loses nothing: a log can always be continued.
"""

import asyncio
from collections.abc import Callable
from time import monotonic

from common.messages import PromptScores, Token
from pd_master.actions import Deliver
from pd_master.errors import RequestError
from pd_master.generation import Generation
from pd_master.token_log import TokenLog

MAX_UNREAD_TOKENS = 8192


class TokenStream:
    def __init__(self, generations: list[Generation], resume: Callable[[list[Generation]], None]) -> None:
        self.generations = {generation.log: generation for generation in generations}
        self._resume = resume
        self._deliveries: asyncio.Queue[tuple[Deliver, float]] = asyncio.Queue()
        self._unread_tokens = 0
        self._paused = False

    def put(self, delivery: Deliver) -> list[Generation]:
        """Returns the logs that must now be paused."""
        self._deliveries.put_nowait((delivery, monotonic()))
        self._unread_tokens += _size(delivery)
        if self._paused or self._unread_tokens <= MAX_UNREAD_TOKENS:
            return []
        self._paused = True
        return list(self.generations.values())

    async def next(self) -> tuple[TokenLog, Token | PromptScores, str, float]:
        """With the node that made it, and the time at which it came."""
        if self._paused and self._deliveries.empty():
            self._paused = False
            self._resume(list(self.generations.values()))
        delivery, at = await self._deliveries.get()
        self._unread_tokens -= _size(delivery)
        if isinstance(delivery.item, RequestError):
            raise delivery.item
        return delivery.generation.log, delivery.item, delivery.node_id, at


def _size(delivery: Deliver) -> int:
    return len(delivery.item.scores) if isinstance(delivery.item, PromptScores) else 1
