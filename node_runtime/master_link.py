"""The node's websocket to one master, from its handshake until it is lost."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import NoReturn

from websockets.asyncio.client import ClientConnection

from common import messages
from common.cluster_token import ClusterToken, Respondent
from common.endpoint import Endpoint
from common.messages import NodeInfo, Register, Report, Welcome
from common.race import race
from node_runtime.dial import dial
from node_runtime.worker import Worker

_HANDSHAKE_TIMEOUT_S = 10.0


class MasterLink:
    def __init__(self, socket: ClientConnection, master: str, node: Worker) -> None:
        self._socket = socket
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
            yield cls(socket, greeting.master, node)

    async def register(self, info: NodeInfo) -> Welcome:
        load = await asyncio.to_thread(self._node.inbox.call, partial(self._node.load_for, self.master))
        await self._socket.send(messages.REGISTER.encode(Register(replace(info, role=self._node.role_name), load)))
        return messages.WELCOME.decode(await asyncio.wait_for(self._socket.recv(), _HANDSHAKE_TIMEOUT_S))

    async def serve(self, welcome: Welcome) -> None:
        """Raises when the link is lost, and frees the master's work."""
        node, loop = self._node, asyncio.get_running_loop()
        reports: asyncio.Queue[Report] = asyncio.Queue()  # a master that stops reading misses a ping, which bounds it

        def send(report: Report) -> None:
            loop.call_soon_threadsafe(reports.put_nowait, report)

        node.inbox.post(partial(node.outbox.attach, self.master, send))
        try:
            await race(
                self._pass_on_orders(),
                self._pass_on_reports(reports),
                self._ask_for_heartbeats(welcome),
                self._watch_master(welcome),
            )
        finally:
            node.inbox.post(partial(node.forget, self.master))

    async def _pass_on_orders(self) -> NoReturn:
        while True:
            self._node.inbox.post(partial(self._node.obey, messages.ORDER.decode(await self._socket.recv())))

    async def _pass_on_reports(self, reports: asyncio.Queue[Report]) -> NoReturn:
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
