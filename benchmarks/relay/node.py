"""A node that only emits tokens."""

import os
import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from websockets.asyncio.client import ClientConnection, connect

from common import messages
from common.checkpoint import Checkpoint
from common.cluster_token import ClusterToken, Respondent
from common.messages import Address, Continue, Fingerprint, Load, NodeInfo, Pages, Register, Report, Started, Token

_AMPLE = 1 << 20
_LOAD = Load(Pages(_AMPLE, _AMPLE, 0, 0), room_pages=_AMPLE, room_sequences=_AMPLE)


class ScriptedNode:
    def __init__(self, socket: ClientConnection, text: list[int]) -> None:
        self._socket = socket
        self._text = text
        self._orders: list[tuple[Continue, int]] = []  # each with where its answer begins in the text

    @classmethod
    @asynccontextmanager
    async def joined(cls, address: Address, checkpoint: Checkpoint, text: list[int]) -> AsyncIterator["ScriptedNode"]:
        fingerprint = Fingerprint(checkpoint.config_digest, checkpoint.tokenizer_digest, "", "")
        info = NodeInfo("scripted", "unified", "", os.getpid(), fingerprint, "", 32, _AMPLE, _AMPLE, (), address)
        async with connect(
            f"ws://{address}{messages.REGISTER_PATH}", compression=None, proxy=None, ping_interval=None
        ) as socket:
            respondent = Respondent(ClusterToken(), messages.REGISTER_PATH.encode(), await socket.recv())
            await socket.send(respondent.answer)
            respondent.check(await socket.recv())
            messages.GREETING.decode(await socket.recv())
            await socket.send(messages.REGISTER.encode(Register(info, _LOAD)))
            messages.WELCOME.decode(await socket.recv())
            yield cls(socket, text)

    async def start(self, streams: int) -> None:
        self._orders = []
        while len(self._orders) < streams:
            if isinstance(order := messages.ORDER.decode(await self._socket.recv()), Continue):
                self._orders.append((order, random.randrange(len(self._text))))
                await self._socket.send(messages.REPORT.encode(Report(_LOAD, (Started(order.attempt),))))

    async def step(self, number: int) -> None:
        tokens = (
            Token(order.attempt, len(order.prompt) + number, self._text[(start + number) % len(self._text)])
            for order, start in self._orders
        )
        await self._socket.send(messages.REPORT.encode(Report(_LOAD, tuple(tokens))))
