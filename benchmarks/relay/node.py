"""A node that only emits tokens."""

import os
import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from websockets.asyncio.client import ClientConnection, connect

from baton_common.checkpoint import Checkpoint
from baton_common.net.cluster_token import AuthResponder, ClusterToken
from baton_common.protocol import messages
from baton_common.protocol.messages import (
    Address,
    AttemptStarted,
    Generate,
    ModelFingerprint,
    NodeInfo,
    NodeLoad,
    NodeReport,
    PageCounts,
    Registration,
    Token,
)

_AMPLE = 1 << 20
_LOAD = NodeLoad(PageCounts(_AMPLE, _AMPLE, 0, 0), room_pages=_AMPLE, room_sequences=_AMPLE)


class ScriptedNode:
    def __init__(self, socket: ClientConnection, text: list[int]) -> None:
        self._socket = socket
        self._text = text
        self._orders: list[tuple[Generate, int]] = []  # each with where its answer begins in the text

    @classmethod
    @asynccontextmanager
    async def joined(cls, address: Address, checkpoint: Checkpoint, text: list[int]) -> AsyncIterator["ScriptedNode"]:
        fingerprint = ModelFingerprint(checkpoint.config_digest, checkpoint.tokenizer_digest, "", "")
        info = NodeInfo("scripted", "unified", "", os.getpid(), fingerprint, "", 32, _AMPLE, _AMPLE, (), address)
        async with connect(
            f"ws://{address}{messages.REGISTER_PATH}", compression=None, proxy=None, ping_interval=None
        ) as socket:
            respondent = AuthResponder(ClusterToken(), messages.REGISTER_PATH.encode(), await socket.recv())
            await socket.send(respondent.answer)
            respondent.check(await socket.recv())
            messages.MASTER_HELLO.decode(await socket.recv())
            await socket.send(messages.REGISTRATION.encode(Registration(info, _LOAD)))
            messages.REGISTRATION_ACK.decode(await socket.recv())
            yield cls(socket, text)

    async def start(self, streams: int) -> None:
        self._orders = []
        while len(self._orders) < streams:
            if isinstance(order := messages.COMMAND.decode(await self._socket.recv()), Generate):
                self._orders.append((order, random.randrange(len(self._text))))
                await self._socket.send(messages.REPORT.encode(NodeReport(_LOAD, (AttemptStarted(order.attempt),))))

    async def step(self, number: int) -> None:
        tokens = (
            Token(order.attempt, len(order.prompt) + number, self._text[(start + number) % len(self._text)])
            for order, start in self._orders
        )
        await self._socket.send(messages.REPORT.encode(NodeReport(_LOAD, tuple(tokens))))
