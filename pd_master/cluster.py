"""The dispatcher on the event loop: gives it the time, and carries out its actions."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic
from typing import NoReturn

from common.messages import Order, PromptScores, Register, Report, Token
from common.settings import MasterSettings
from pd_master.actions import Deliver, Disconnect, Send
from pd_master.dispatcher import Dispatcher
from pd_master.errors import RequestError
from pd_master.generation import Generation
from pd_master.metrics import Metrics
from pd_master.registry import Member
from pd_master.token_log import TokenLog

log = logging.getLogger(__name__)


class TokenStream:
    """What the nodes add to one request's logs, each item with the time at which it came.

    The logs' lengths bound the queue.
    """

    def __init__(self, generations: list[Generation]) -> None:
        self.generations = {generation.log: generation for generation in generations}
        self.deliveries: asyncio.Queue[tuple[Deliver, float]] = asyncio.Queue()

    async def next(self) -> tuple[TokenLog, Token | PromptScores, float]:
        delivery, at = await self.deliveries.get()
        if isinstance(delivery.item, RequestError):
            raise delivery.item
        return delivery.generation.log, delivery.item, at


class Cluster:
    def __init__(self, dispatcher: Dispatcher, settings: MasterSettings, metrics: Metrics) -> None:
        self.boot_id = dispatcher.boot_id
        self.registry = dispatcher.registry
        self.heartbeat_s = min(1.0, settings.node_timeout / 5)
        self._dispatcher = dispatcher
        self._metrics = metrics
        self._streams: dict[Generation, TokenStream] = {}
        self._orders: dict[Member, asyncio.Queue[Order | None]] = {}

    @property
    def queued(self) -> int:
        return self._dispatcher.queued

    @contextmanager
    def generating(self, token_logs: list[TokenLog]) -> Iterator[TokenStream]:
        """Leaving the block, for whatever reason, frees the logs' work on every node."""
        with self._acting():
            generations = self._dispatcher.submit(token_logs, monotonic())
            stream = TokenStream(generations)
            self._streams |= dict.fromkeys(generations, stream)
        try:
            yield stream
        finally:
            with self._acting():
                self._dispatcher.cancel(generations)
            for generation in generations:
                del self._streams[generation]

    def close(self, generation: Generation, choice: int) -> None:
        with self._acting():
            self._dispatcher.close(generation, choice)

    @contextmanager
    def membership(self, registration: Register) -> Iterator[tuple[Member, asyncio.Queue[Order | None]]]:
        """Keeps a node in the cluster, and gives its orders. None among them means that it was declared dead."""
        member = Member(registration.node, registration.load, monotonic())
        with self._acting():
            self._dispatcher.join(member)
            self._orders[member] = asyncio.Queue()
        log.info("%s joined from %r", member.info.id, member.info.host)
        try:
            yield member, self._orders[member]
        finally:
            with self._acting():
                self._dispatcher.leave(member)
            del self._orders[member]
            log.info("%s left", member.info.id)

    def hear(self, member: Member, report: Report) -> None:
        if member in self.registry:
            self._metrics.count_work(member.info.role, member.load, report.load)
            with self._acting():
                self._dispatcher.hear(member, report, monotonic())

    async def keep_time(self) -> NoReturn:
        while True:
            before = monotonic()
            await asyncio.sleep(self.heartbeat_s)
            # After a stall of our own, the nodes' silence is only their reports lying unread.
            if monotonic() - before < 2 * self.heartbeat_s:
                with self._acting():
                    self._dispatcher.tick(monotonic())

    @contextmanager
    def _acting(self) -> Iterator[None]:
        try:
            yield
        finally:
            for action in self._dispatcher.take_actions():
                match action:
                    case Deliver(generation):
                        self._streams[generation].deliveries.put_nowait((action, monotonic()))
                    case Send(member, order):
                        self._orders[member].put_nowait(order)
                    case Disconnect(member):
                        self._orders[member].put_nowait(None)
                    case _:
                        self._metrics.count(action)
