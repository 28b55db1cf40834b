"""The node's websocket to one master, from its handshake until it is lost."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import NoReturn

from websockets.asyncio.client import ClientConnection

from common import messages
from common.cluster_token import ClusterToken, Respondent
from common.endpoint import Endpoint
from common.messages import NodeInfo, Probe, ProbeResult, Register, Report, Welcome
from common.race import race
from kv_transfer.probe import run_probe
from node_runtime.dial import dial
from node_runtime.worker import Worker

_HANDSHAKE_TIMEOUT_S = 10.0


class MasterLink:
    def __init__(self, socket: ClientConnection, master: str, token: ClusterToken, node: Worker) -> None:
        self._socket = socket
        self._token = token
        self._node = node
        self.master = master  # its boot id

    @classmethod
    @asynccontextmanager
    async def open(cls, endpoint: Endpoint, token: ClusterToken, node: Worker) -> AsyncIterator["MasterLink"]:
        async with dial(endpoint) as socket:
            async with asyncio.timeout(_HANDSHAKE_TIMEOUT_S):
                respondent = Respondent(token, messages.REGISTER_PATH.encode(), await socket.recv())
                await socket.send(respondent.answer)
                respondent.check(await socket.recv())
                greeting = messages.GREETING.decode(await socket.recv())
            yield cls(socket, greeting.master, token, node)

    async def register(self, info: NodeInfo) -> Welcome:
        load = await asyncio.to_thread(self._node.inbox.call, partial(self._node.load_for, self.master))
        await self._socket.send(messages.REGISTER.encode(Register(replace(info, role=self._node.role_name), load)))
        return messages.WELCOME.decode(await asyncio.wait_for(self._socket.recv(), _HANDSHAKE_TIMEOUT_S))

    async def serve(self, welcome: Welcome) -> None:
        """Raises when the link is lost, and frees the master's work."""
        node, loop = self._node, asyncio.get_running_loop()
        reports = asyncio.Queue[Report | ProbeResult]()  # a master that stops reading misses a ping, which bounds it

        def send(report: Report | ProbeResult) -> None:
            loop.call_soon_threadsafe(reports.put_nowait, report)

        node.inbox.post(partial(node.outbox.attach, self.master, send))
        try:
            await race(
                self._pass_on_orders(send),
                self._pass_on_reports(reports),
                self._ask_for_heartbeats(welcome),
                self._watch_master(welcome),
            )
        finally:
            node.inbox.post(partial(node.forget, self.master))

    async def _pass_on_orders(self, send: Callable[[ProbeResult], None]) -> NoReturn:
        """A probe goes past the step loop, whose long steps would delay it. A master has one at a time on a path."""

        def probe(order: Probe) -> None:
            result = run_probe(order, self._token)
            with suppress(RuntimeError):  # the event loop has ended, since the node is leaving
                send(result)

        while True:
            if isinstance(order := messages.ORDER.decode(await self._socket.recv()), Probe):
                threading.Thread(target=probe, args=(order,), name="kv-probe", daemon=True).start()
            else:
                self._node.inbox.post(partial(self._node.obey, order))

    async def _pass_on_reports(self, reports: asyncio.Queue[Report | ProbeResult]) -> NoReturn:
        while True:
            await self._socket.send(messages.REPORT.encode(await reports.get()))

    async def _ask_for_heartbeats(self, welcome: Welcome) -> NoReturn:
        while True:
            await asyncio.sleep(welcome.heartbeat_s)
            self._node.outbox.heartbeat_due = True
            self._node.inbox.post(lambda: None)  # wakes an idle step loop

    async def _watch_master(self, welcome: Welcome) -> NoReturn:
        while True:
            await asyncio.sleep(welcome.heartbeat_s)
            try:
                async with asyncio.timeout(welcome.timeout_s):
                    await (await self._socket.ping())
            except TimeoutError:
                self._socket.transport.abort()  # a goodbye would wait behind what the master has not read
                raise TimeoutError("it fell silent") from None
