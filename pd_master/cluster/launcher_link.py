"""The master's socket to the `baton serve` launcher that started it, which alone can start and stop nodes."""

import asyncio
import secrets
import socket
from collections.abc import Callable
from typing import NoReturn

from baton_common.net.race import race
from baton_common.protocol import scaling
from baton_common.protocol.scaling import ListedNode, NodeListMessage, ResizeMessage, ResizeResult, RoleCounts
from pd_master.errors import RequestError, shutting_down

_POLL_S = 0.1


class LauncherLink:
    def __init__(self, sock: socket.socket, nodes: Callable[[], tuple[ListedNode, ...]]) -> None:
        sock.setblocking(False)
        self._socket = sock
        self._nodes = nodes
        self._unsent: list[ResizeMessage] = []
        self._awaited: dict[str, asyncio.Future[ResizeResult]] = {}

    async def resize(self, counts: RoleCounts, weights: scaling.NewWeights | None = None) -> RoleCounts:
        """Returns once the cluster has that size, and those weights."""
        request_id = secrets.token_hex(8)
        self._unsent.append(ResizeMessage(request_id, counts, weights))
        self._awaited[request_id] = asyncio.get_running_loop().create_future()
        try:
            result = await self._awaited[request_id]
        finally:
            del self._awaited[request_id]
        if result.error is not None:
            raise RequestError(409, "cannot_update" if weights else "cannot_scale", result.error)
        return result.counts

    async def retire_model(self, added_name: str | None) -> None:
        message = scaling.TO_LAUNCHER.encode(scaling.RetireModelMessage(added_name))
        await asyncio.get_running_loop().sock_sendall(self._socket, message)

    async def run(self) -> NoReturn:
        """Serves the socket until cancelled, and then fails the resizes that are still pending."""
        try:
            await race(self._send_updates(), self._receive_results())
        finally:
            for future in self._awaited.values():
                if not future.done():
                    future.set_exception(shutting_down())
        raise AssertionError("neither loop returns")

    async def _send_updates(self) -> NoReturn:
        loop, sent = asyncio.get_running_loop(), None
        while True:
            if (nodes := NodeListMessage(self._nodes())) != sent:
                await loop.sock_sendall(self._socket, scaling.TO_LAUNCHER.encode(sent := nodes))
            while self._unsent:
                await loop.sock_sendall(self._socket, scaling.TO_LAUNCHER.encode(self._unsent.pop(0)))
            await asyncio.sleep(_POLL_S)

    async def _receive_results(self) -> NoReturn:
        while True:
            datagram = await asyncio.get_running_loop().sock_recv(self._socket, scaling.MAX_DATAGRAM_BYTES)
            result = scaling.TO_MASTER.decode(datagram)
            if (future := self._awaited.get(result.request_id)) and not future.done():
                future.set_result(result)
