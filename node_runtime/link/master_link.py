"""The node's websocket to one master, from its handshake until it is lost."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import NoReturn

from websockets.asyncio.client import ClientConnection, connect

from baton_common.net.cluster_token import AuthResponder, ClusterToken
from baton_common.net.endpoint import HttpEndpoint
from baton_common.net.race import race
from baton_common.protocol import messages
from baton_common.protocol.messages import REGISTER_PATH, KvPortProbeResult, NodeReport, ProbeKvPorts, RegistrationAck
from kv_transfer.probe import run_probe
from node_runtime.link.linked_node import MasterLinkHandler

_CLOSE_TIMEOUT_S = 1.0
_HANDSHAKE_TIMEOUT_S = 10.0


class _ConnectWithoutRedirects(connect):
    def process_redirect(self, exc: Exception) -> Exception:
        """A master never redirects, and whatever else answers at its port is not obeyed."""
        return exc


class _AbortingConnection(ClientConnection):
    def eof_received(self) -> None:
        """Drops what is still unsent. asyncio would send it first, and then fail in the abort that always follows."""
        super().eof_received()
        if self.transport.can_write_eof():  # TLS does not have the fault, and is in the midst of its own shutdown
            self.transport.abort()


def dial(master: HttpEndpoint) -> connect:
    return _ConnectWithoutRedirects(
        master.url_of(REGISTER_PATH).replace("http", "ws", 1),
        ssl=master.tls(),
        max_size=messages.MAX_MESSAGE_BYTES,
        compression=None,
        proxy=None,
        ping_interval=None,
        close_timeout=_CLOSE_TIMEOUT_S,
        create_connection=_AbortingConnection,
    )


class MasterLink:
    def __init__(self, socket: ClientConnection, master: str, token: ClusterToken, node: MasterLinkHandler) -> None:
        self._socket = socket
        self._token = token
        self._node = node
        self.master = master  # its boot id

    @classmethod
    @asynccontextmanager
    async def open(
        cls, endpoint: HttpEndpoint, token: ClusterToken, node: MasterLinkHandler
    ) -> AsyncIterator["MasterLink"]:
        async with dial(endpoint) as socket:
            async with asyncio.timeout(_HANDSHAKE_TIMEOUT_S):
                responder = AuthResponder(token, messages.REGISTER_PATH.encode(), await socket.recv())
                await socket.send(responder.answer)
                responder.check(await socket.recv())
                hello = messages.MASTER_HELLO.decode(await socket.recv())
            yield cls(socket, hello.master, token, node)

    async def register(self, info: messages.NodeInfo) -> RegistrationAck:
        load = await asyncio.to_thread(self._node.inbox.call, partial(self._node.load_for, self.master))
        await self._socket.send(
            messages.REGISTRATION.encode(messages.Registration(replace(info, role=self._node.role_name), load))
        )
        return messages.REGISTRATION_ACK.decode(await asyncio.wait_for(self._socket.recv(), _HANDSHAKE_TIMEOUT_S))

    async def serve(self, ack: RegistrationAck) -> None:
        """Relays commands and reports. When the link is lost, it frees the master's work and raises."""
        node, loop = self._node, asyncio.get_running_loop()
        # The queue needs no limit: a master that stops reading misses a ping, and is dropped.
        reports = asyncio.Queue[NodeReport | KvPortProbeResult]()

        def send(report: NodeReport | KvPortProbeResult) -> None:
            loop.call_soon_threadsafe(reports.put_nowait, report)

        node.inbox.post(partial(node.outbox.attach, self.master, send))
        try:
            await race(
                self._relay_commands(send),
                self._relay_reports(reports),
                self._ask_for_heartbeats(ack),
                self._watch_master(ack),
            )
        finally:
            node.inbox.post(partial(node.forget, self.master))

    async def _relay_commands(self, send: Callable[[KvPortProbeResult], None]) -> NoReturn:
        """A KV probe bypasses the step loop, whose long steps would delay it. A master sends one at a time per path."""

        def probe(command: ProbeKvPorts) -> None:
            result = run_probe(command, self._token)
            with suppress(RuntimeError):  # the event loop has ended, since the node is leaving
                send(result)

        while True:
            if isinstance(command := messages.COMMAND.decode(await self._socket.recv()), ProbeKvPorts):
                threading.Thread(target=probe, args=(command,), name="kv-probe", daemon=True).start()
            else:
                self._node.inbox.post(partial(self._node.handle, command))

    async def _relay_reports(self, reports: asyncio.Queue[NodeReport | KvPortProbeResult]) -> NoReturn:
        while True:
            await self._socket.send(messages.REPORT.encode(await reports.get()))

    async def _ask_for_heartbeats(self, ack: RegistrationAck) -> NoReturn:
        while True:
            await asyncio.sleep(ack.heartbeat_s)
            self._node.outbox.heartbeat_due = True
            self._node.inbox.post(lambda: None)  # wakes an idle step loop

    async def _watch_master(self, ack: RegistrationAck) -> NoReturn:
        while True:
            await asyncio.sleep(ack.heartbeat_s)
            try:
                async with asyncio.timeout(ack.timeout_s):
                    await (await self._socket.ping())
            except TimeoutError:
                self._socket.transport.abort()  # a close frame would wait behind what the master has not read
                raise TimeoutError("it fell silent") from None
