"""Runs the dispatcher on the event loop: gives it the time, and carries out its actions."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from baton_common.protocol import messages
from baton_common.protocol.messages import Command, KvPortProbeResult, NodeReport, Registration, RoleName
from pd_master.cluster.registry import NodeRecord
from pd_master.errors import RequestError, invalid
from pd_master.observability.metrics import Metrics
from pd_master.scheduling import actions
from pd_master.scheduling.dispatcher import Dispatcher
from pd_master.scheduling.generation import DispatchState
from pd_master.scheduling.token_log import TokenLog
from pd_master.serving.token_stream import StreamWakeBatcher, TokenStream

logger = logging.getLogger(__name__)


class AsyncDispatcher:
    def __init__(self, dispatcher: Dispatcher, metrics: Metrics) -> None:
        self.registry = dispatcher.registry
        self.require_queue_space = dispatcher.require_queue_space
        self.is_needed = dispatcher.is_needed
        self.wanted_nodes = dispatcher.balancer.wanted
        self._dispatcher = dispatcher
        self._metrics = metrics
        self._streams: dict[DispatchState, TokenStream] = {}
        self._batcher = StreamWakeBatcher()
        self._commands: dict[NodeRecord, asyncio.Queue[Command | None]] = {}

    @property
    def queued(self) -> int:
        return self._dispatcher.queued

    @contextmanager
    def generating(self, token_logs: list[TokenLog]) -> Iterator[TokenStream]:
        """Leaving the block, for whatever reason, frees the logs' work on every node."""
        with self._applying_actions():
            generations = self._dispatcher.submit(token_logs, monotonic())
            stream = TokenStream(generations, self._resume)
            self._streams |= dict.fromkeys(generations, stream)
        try:
            yield stream
        finally:
            with self._applying_actions():
                self._dispatcher.cancel(generations)
            for generation in generations:
                del self._streams[generation]

    def close_choice(self, generation: DispatchState, choice: int) -> None:
        with self._applying_actions():
            self._dispatcher.close_choice(generation, choice)

    def fail_all(self, error: RequestError) -> None:
        with self._applying_actions():
            self._dispatcher.cancel(list(self._streams), error)

    def send(self, node: NodeRecord, command: Command) -> None:
        """Sends a command that does not concern the dispatcher."""
        self._commands[node].put_nowait(command)

    async def drain(self, node: NodeRecord) -> None:
        """Returns once the node has left. The last one with old weights first finishes its requests, however long."""
        while node in self.registry and self.is_needed(node):  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        if node in self.registry:
            self.send(node, messages.DrainCommand())
        while node in self.registry:  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        if not node.load.draining:
            raise RequestError(503, "node_lost", f"{node.id} was lost before it began to drain.")

    async def switch_role(self, node: NodeRecord, role: RoleName) -> None:
        """Returns once the node has the role."""
        if role != "unified" and not node.info.transfers_kv:
            raise invalid("role", f"{node.id} moves no KV, so it can only be unified")
        with self._applying_actions():
            self._dispatcher.switch_role(node, role)
        while node in self.registry and node.requested_role == role:  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        if node not in self.registry:
            raise RequestError(503, "node_lost", f"{node.id} has left the cluster.")
        if node.role != role:
            raise RequestError(409, "role_changed", f"{node.id} was given another role meanwhile.")

    @contextmanager
    def registered(self, registration: Registration) -> Iterator[tuple[NodeRecord, asyncio.Queue[Command | None]]]:
        """Keeps a node registered during the block, and yields its command queue. None there means disconnect."""
        node = NodeRecord(registration.node, registration.load, monotonic())
        with self._applying_actions():
            self._dispatcher.join(node)
            self._commands[node] = asyncio.Queue()
        logger.info("%s joined from %r", node.id, node.info.host)
        try:
            yield node, self._commands[node]
        finally:
            with self._applying_actions():
                self._dispatcher.leave(node)
            del self._commands[node]
            logger.info("%s left", node.id)

    def on_report(self, node: NodeRecord, report: NodeReport | KvPortProbeResult) -> None:
        if isinstance(report, KvPortProbeResult):
            with self._applying_actions():
                self._dispatcher.on_probe_result(node, report, monotonic())
        elif node in self.registry:
            self._metrics.count_work(node.role, node.load, report.load)
            with self._applying_actions():
                self._dispatcher.on_report(node, report, monotonic())

    def tick(self) -> None:
        with self._applying_actions():
            self._dispatcher.tick(monotonic())

    def _resume(self, generations: list[DispatchState]) -> None:
        with self._applying_actions():
            self._dispatcher.resume(generations)

    @contextmanager
    def _applying_actions(self) -> Iterator[None]:
        """Carries out the actions that the dispatcher queued during the block, even if the block raised."""
        try:
            yield
        finally:
            to_pause: list[DispatchState] = []
            for action in self._dispatcher.take_actions():
                match action:
                    case actions.DeliverOutput():
                        to_pause += (stream := self._streams[action.generation]).put(action)
                        self._batcher.schedule_wake(stream)
                    case actions.SendToNode(node, command):
                        self._commands[node].put_nowait(command)
                    case actions.DisconnectNode(node):
                        self._commands[node].put_nowait(None)
                    case actions.HandoffBreakObserved(target):
                        logger.warning("KV did not reach %s at %s", target.id, target.info.kv_address)
                        self._metrics.count(action)
                    case actions.KvPathDownEvent(source, target, reason):
                        logger.warning(
                            "%s cannot send KV to %s (%r), so requests avoid that path until it answers; "
                            "check the receiver's --advertise, and the network between them",
                            source.id,
                            target.id,
                            reason[:200],
                        )
                    case actions.KvPathUpEvent(source, target):
                        logger.info("%s can send KV to %s again", source.id, target.id)
                    case actions.RoleSwitchObserved(node):
                        logger.info("%s is a %s node now", node.id, node.role)
                        self._metrics.count(action)
                    case _:
                        self._metrics.count(action)
            if to_pause:
                with self._applying_actions():
                    self._dispatcher.pause(to_pause)
