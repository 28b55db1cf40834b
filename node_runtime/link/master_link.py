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
from baton_common.net.tls import MessageLink, crosses_hosts
from baton_common.protocol import messages
from baton_common.protocol.messages import REGISTER_PATH, NodeReport, ProbeKvPorts, RegistrationAck, Report
from kv_transfer.probe import run_probe
from node_runtime.link.held_streams import HeldStreams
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
    def __init__(
        self, socket: ClientConnection, link: MessageLink, master: str, token: ClusterToken, node: MasterLinkHandler
    ) -> None:
        self._socket, self._link = socket, link
        self._token = token
        self._node = node
        self.master = master  # its boot id

    @classmethod
    @asynccontextmanager
    async def open(
        cls, endpoint: HttpEndpoint, token: ClusterToken, node: MasterLinkHandler
    ) -> AsyncIterator["MasterLink"]:
        async with dial(endpoint) as socket:
            link, ends = MessageLink(socket.send, socket.recv), (socket.local_address, socket.remote_address)
            wish = messages.WITH_TLS if token and crosses_hosts(*ends) else b""
            async with asyncio.timeout(_HANDSHAKE_TIMEOUT_S):
                responder = AuthResponder(token, REGISTER_PATH.encode() + wish, await link.receive())
                await link.send(responder.answer + wish)
                responder.check(await link.receive())
                if wish:
                    await link.encrypt(token, server_side=False)
                hello = messages.MASTER_HELLO.decode(await link.receive())
            yield cls(socket, link, hello.master, token, node)

    async def register(self, info: messages.NodeInfo) -> RegistrationAck:
        load = await asyncio.to_thread(self._node.inbox.call, partial(self._node.load_for, self.master))
        await self._link.send(
            messages.REGISTRATION.encode(messages.Registration(replace(info, role=self._node.role_name), load))
        )
        return messages.REGISTRATION_ACK.decode(await asyncio.wait_for(self._link.receive(), _HANDSHAKE_TIMEOUT_S))

    async def serve(self, ack: RegistrationAck, held: HeldStreams) -> None:
        """Relays commands and reports. When the link is lost, it frees the master's work and raises."""
        node, loop = self._node, asyncio.get_running_loop()
        # The queue needs no limit: a master that stops reading misses a ping, and is dropped.
        reports = asyncio.Queue[Report]()

        def send(report: Report) -> None:
            loop.call_soon_threadsafe(reports.put_nowait, report)

        node.inbox.post(partial(node.outbox.attach, self.master, send))
        held.attach(self.master)
        try:
            await race(
                self._relay_commands(send, held),
                self._relay_reports(reports, held),
                self._ask_for_heartbeats(ack),
                self._watch_master(ack),
            )
        finally:
            held.detach(self.master)
            node.inbox.post(partial(node.forget, self.master))

    async def _relay_commands(self, send: Callable[[Report], None], held: HeldStreams) -> NoReturn:
        """Some bypass the step loop, whose long steps would delay them. A master sends one probe at a time per path."""

        def probe(command: ProbeKvPorts) -> None:
            result = run_probe(command, self._token)
            with suppress(RuntimeError):  # the event loop has ended, since the node is leaving
                send(result)

        while True:
            match command := messages.COMMAND.decode(await self._link.receive()):
                case ProbeKvPorts():
                    threading.Thread(target=probe, args=(command,), name="kv-probe", daemon=True).start()
                case messages.FindStreamCommand():
                    send(held.find(command, self.master))
                case messages.KeepResponseCommand():
                    held.keep(command, self.master)
                case _:
                    held.note_command(command)
                    self._node.inbox.post(partial(self._node.handle, command))

    async def _relay_reports(self, reports: asyncio.Queue[Report], held: HeldStreams) -> NoReturn:
        while True:
            if isinstance(report := await reports.get(), NodeReport):
                held.note_report(report)
            await self._link.send(messages.REPORT.encode(report))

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
