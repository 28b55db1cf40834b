"""Clients that only count events, so that they leave the master a core."""

import asyncio
import json

from baton_common.protocol.messages import Address

_EVENT = b"data: {"


class Audience:
    def __init__(self) -> None:
        self.events = 0
        self._news = asyncio.Event()
        self._transports: list[asyncio.Transport] = []

    async def ask(self, address: Address, streams: int, tokens: int) -> None:
        body = json.dumps({"prompt": "Once upon a time", "max_tokens": tokens, "ignore_eos": True, "stream": True})
        headers = f"Host: {address}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        for _stream in range(streams):
            transport, _ = await asyncio.get_running_loop().create_connection(lambda: _Listener(self), *address)
            self._transports.append(transport)
        for transport in self._transports:
            transport.write(f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())

    def count(self, events: int) -> None:
        self.events += events
        self._news.set()

    async def has_heard(self, events: int) -> None:
        while self.events < events:
            self._news.clear()
            await self._news.wait()

    def leave(self) -> None:
        for transport in self._transports:
            transport.close()


class _Listener(asyncio.Protocol):
    def __init__(self, audience: Audience) -> None:
        self._audience = audience
        self._tail = b""

    def data_received(self, data: bytes) -> None:
        assert b'"error"' not in data, data
        data = self._tail + data
        self._tail = data[1 - len(_EVENT) :]
        self._audience.count(data.count(_EVENT))
