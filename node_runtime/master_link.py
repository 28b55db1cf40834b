"""The node's websocket to a master. It dials until it is answered, and again whenever the link is lost."""

import asyncio
import logging
import threading
from functools import partial
from typing import NoReturn
from urllib.parse import urlsplit

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, WebSocketException

from common import messages
from common.errors import SetupError, first_line
from common.messages import NodeInfo, Register, Report
from common.wire import ProtocolError
from node_runtime.node import Node

log = logging.getLogger(__name__)

_FIRST_RETRY_S, _LONGEST_RETRY_S = 0.05, 1.0
_WELCOME_TIMEOUT_S = 10.0


def registration_url(master_url: str) -> str:
    try:
        parts = urlsplit(master_url if "://" in master_url else f"http://{master_url}")
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return f"{parts.scheme.replace('http', 'ws')}://{parts.netloc}{messages.REGISTER_PATH}"
    except ValueError:
        pass
    raise SetupError(f"--master takes a URL such as http://127.0.0.1:8000, not {master_url!r}.")


class MasterLink:
    def __init__(self, url: str, info: NodeInfo, node: Node) -> None:
        self._url = url
        self._info = info
        self._node = node
        self._retry_s = _FIRST_RETRY_S

    def start(self) -> None:
        threading.Thread(target=lambda: asyncio.run(self._keep_connected()), name="master-link", daemon=True).start()

    async def _keep_connected(self) -> None:
        while True:
            try:
                async with connect(
                    self._url, max_size=messages.MAX_MESSAGE_BYTES, compression=None, proxy=None
                ) as link:
                    await self._converse(link)
            except (OSError, WebSocketException, ProtocolError) as error:
                closing = error.rcvd if isinstance(error, ConnectionClosed) else None
                if closing is not None and closing.code == messages.REFUSED_CLOSE_CODE:
                    self._node.inbox.post(partial(_give_up, f"The master refused this node: {closing.reason}."))
                    return
                if self._retry_s == _FIRST_RETRY_S:
                    log.info("waiting for the master at %s (%s)", self._url, first_line(error))
            await asyncio.sleep(self._retry_s)
            self._retry_s = min(2 * self._retry_s, _LONGEST_RETRY_S)

    async def _converse(self, link: ClientConnection) -> None:
        node, loop = self._node, asyncio.get_running_loop()
        load = await asyncio.to_thread(node.inbox.call, node.load)
        await link.send(messages.REGISTER.encode(Register(self._info, load)))
        welcome = messages.WELCOME.decode(await asyncio.wait_for(link.recv(), _WELCOME_TIMEOUT_S))
        log.info("joined the master at %s", self._url)
        self._retry_s = _FIRST_RETRY_S

        # A master that stops reading also fails the websocket's pings, which bounds this queue.
        reports: asyncio.Queue[Report] = asyncio.Queue()

        def send(report: Report) -> None:
            loop.call_soon_threadsafe(reports.put_nowait, report)

        node.inbox.post(partial(node.outbox.attach, welcome.master, send))
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._pass_on_orders(link))
                tasks.create_task(self._pass_on_reports(link, reports))
                tasks.create_task(self._ask_for_heartbeats(welcome.heartbeat_s))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        finally:
            node.inbox.post(partial(node.forget, welcome.master))

    async def _pass_on_orders(self, link: ClientConnection) -> NoReturn:
        while True:
            self._node.inbox.post(partial(self._node.obey, messages.ORDER.decode(await link.recv())))

    async def _pass_on_reports(self, link: ClientConnection, reports: asyncio.Queue[Report]) -> NoReturn:
        while True:
            await link.send(messages.REPORT.encode(await reports.get()))

    async def _ask_for_heartbeats(self, interval_s: float) -> NoReturn:
        while True:
            await asyncio.sleep(interval_s)
            self._node.outbox.heartbeat_due = True
            self._node.inbox.post(lambda: None)  # wakes an idle step loop


def _give_up(reason: str) -> NoReturn:
    raise SetupError(reason)
