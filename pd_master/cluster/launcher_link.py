"""The master's line to the `baton serve` that started it, which alone can start and stop nodes."""

import asyncio
import secrets
import socket
from typing import NoReturn

from baton_common.net.race import race
from baton_common.protocol.scaling import (
    MAX_DATAGRAM_BYTES,
    TO_LAUNCHER,
    TO_MASTER,
    JoinedNode,
    NodeList,
    ResizeRequest,
    ResizeResult,
    RoleCounts,
)
from pd_master.cluster.registry import NodeRegistry
from pd_master.errors import RequestError, shutting_down

_POLL_S = 0.1


class LauncherLink:
    def __init__(self, line: socket.socket, registry: NodeRegistry) -> None:
        line.setblocking(False)
        self._line = line
        self._registry = registry
        self._unsent: list[ResizeRequest] = []
        self._awaited: dict[str, asyncio.Future[ResizeResult]] = {}

    async def resize(self, counts: RoleCounts) -> RoleCounts:
        """Returns once the cluster has that size."""
        ticket = secrets.token_hex(8)
        self._unsent.append(ResizeRequest(ticket, counts))
        self._awaited[ticket] = asyncio.get_running_loop().create_future()
        try:
            outcome = await self._awaited[ticket]
        finally:
            del self._awaited[ticket]
        if outcome.obstacle is not None:
            raise RequestError(409, "cannot_scale", outcome.obstacle)
        return outcome.counts

    async def converse(self) -> NoReturn:
        try:
            await race(self._tell(), self._listen())
        finally:
            for answer in self._awaited.values():
                if not answer.done():
                    answer.set_exception(shutting_down())
        raise AssertionError("neither job ends")

    async def _tell(self) -> NoReturn:
        loop, told = asyncio.get_running_loop(), None
        while True:
            if (roster := self._roster()) != told:
                await loop.sock_sendall(self._line, TO_LAUNCHER.encode(told := roster))
            while self._unsent:
                await loop.sock_sendall(self._line, TO_LAUNCHER.encode(self._unsent.pop(0)))
            await asyncio.sleep(_POLL_S)

    async def _listen(self) -> NoReturn:
        while True:
            outcome = TO_MASTER.decode(await asyncio.get_running_loop().sock_recv(self._line, MAX_DATAGRAM_BYTES))
            if (answer := self._awaited.get(outcome.ticket)) and not answer.done():
                answer.set_result(outcome)

    def _roster(self) -> NodeList:
        nodes = [(node.info, node.load.draining) for node in self._registry]
        return NodeList(
            tuple(JoinedNode(info.id, info.role, info.host, info.pid, draining) for info, draining in nodes)
        )
