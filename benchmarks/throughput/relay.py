"""How many tokens a second one master relays from a node that computes nothing: `make bench-relay`.

The node reports a token for every stream in each step, and is never more than a few steps ahead of the clients.
"""

import asyncio
import json
import os
import random
import subprocess
import sys
from collections.abc import AsyncIterator, Awaitable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from statistics import median
from time import perf_counter, sleep
from typing import NamedTuple

import httpx
import psutil
import uvloop
from websockets.asyncio.client import ClientConnection, connect

from baton_common.checkpoint import Checkpoint
from baton_common.net.cluster_token import AuthResponder, ClusterToken
from baton_common.net.listeners import raise_open_files_limit
from baton_common.protocol import messages
from baton_common.protocol.messages import Address, GenerateCommand, NodeInfo, NodeLoad, NodeReport, SampledToken
from baton_common.settings import ModelSettings
from benchmarks.cluster import free_address

_AMPLE = 1 << 20
_LOAD = NodeLoad(messages.PageCounts(_AMPLE, _AMPLE, 0, 0), room_pages=_AMPLE, room_sequences=_AMPLE)
_EVENT = b"data: {"
ROUNDS = 2
LOADS = [*[(100, 100), (1000, 100)] * 3, (100, 8000)]  # streams, and tokens in each; the short ones vary most
STEPS_AHEAD = 8, 1  # at 1 the master writes each token by itself, and idles while the node works
_Result = tuple[float, float]  # the tokens a second that the clients received, and the server's CPU seconds for each


class ScriptedNode:
    """A node without an engine. It registers with a master, and reports tokens of `text` for every request."""

    def __init__(self, socket: ClientConnection, text: list[int]) -> None:
        self._socket = socket
        self._text = text
        self._commands: list[
            tuple[GenerateCommand, int]
        ] = []  # each with the offset in the text where its output begins

    @classmethod
    @asynccontextmanager
    async def joined(cls, address: Address, checkpoint: Checkpoint, text: list[int]) -> AsyncIterator["ScriptedNode"]:
        fingerprint = messages.ModelFingerprint(checkpoint.config_digest, checkpoint.tokenizer_digest, "", "")
        info = NodeInfo("scripted", "unified", "", os.getpid(), fingerprint, "", 32, _AMPLE, _AMPLE, (), address)
        url = f"ws://{address}{messages.REGISTER_PATH}"
        async with connect(url, compression=None, proxy=None, ping_interval=None) as socket:
            responder = AuthResponder(ClusterToken(), messages.REGISTER_PATH.encode(), await socket.recv())
            await socket.send(responder.answer)
            responder.check(await socket.recv())
            messages.MASTER_HELLO.decode(await socket.recv())
            await socket.send(messages.REGISTRATION.encode(messages.Registration(info, _LOAD)))
            messages.REGISTRATION_ACK.decode(await socket.recv())
            yield cls(socket, text)

    async def start(self, streams: int) -> None:
        self._commands = []
        while len(self._commands) < streams:
            if isinstance(command := messages.COMMAND.decode(await self._socket.recv()), GenerateCommand):
                self._commands.append((command, random.randrange(len(self._text))))
                started = messages.AttemptStarted(command.attempt)
                await self._socket.send(messages.REPORT.encode(NodeReport(_LOAD, (started,))))

    async def step(self, number: int) -> None:
        tokens = (
            SampledToken(command.attempt, len(command.prompt) + number, self._text[(start + number) % len(self._text)])
            for command, start in self._commands
        )
        await self._socket.send(messages.REPORT.encode(NodeReport(_LOAD, tuple(tokens))))


class RelayBenchClients:
    """Streaming clients that only count events, so that they leave the master a core."""

    def __init__(self) -> None:
        self.events = 0
        self._changed = asyncio.Event()
        self._transports: list[asyncio.Transport] = []

    async def send_requests(self, address: Address, streams: int, tokens: int) -> None:
        body = json.dumps({"prompt": "Once upon a time", "max_tokens": tokens, "ignore_eos": True, "stream": True})
        headers = f"Host: {address}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        for _stream in range(streams):
            transport, _ = await asyncio.get_running_loop().create_connection(lambda: _SseEventCounter(self), *address)
            self._transports.append(transport)
        for transport in self._transports:
            transport.write(f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())

    def count(self, events: int) -> None:
        self.events += events
        self._changed.set()

    async def wait_for(self, events: int) -> None:
        while self.events < events:
            self._changed.clear()
            await self._changed.wait()

    def close(self) -> None:
        for transport in self._transports:
            transport.close()


class _SseEventCounter(asyncio.Protocol):
    def __init__(self, clients: RelayBenchClients) -> None:
        self._clients = clients
        self._tail = b""

    def data_received(self, data: bytes) -> None:
        assert b'"error"' not in data, data
        data = self._tail + data
        self._tail = data[1 - len(_EVENT) :]
        self._clients.count(data.count(_EVENT))


class BenchServerProcess(NamedTuple):
    address: Address
    process: psutil.Process

    @property
    def cpu_s(self) -> float:
        return sum(self.process.cpu_times()[:2])


@contextmanager
def started(*arguments: str) -> Iterator[BenchServerProcess]:
    """Runs `python -m` with these arguments and a free port as the last one, and waits until the server is alive."""
    address = free_address()
    with subprocess.Popen([sys.executable, "-m", *arguments, str(address.port)], stdout=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None and not is_alive(address):
                sleep(0.2)
            yield BenchServerProcess(address, psutil.Process(process.pid))
        finally:
            process.terminate()


def is_alive(address: Address) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"http://{address}/liveness", trust_env=False).is_success
    return False


async def timed(
    server: BenchServerProcess, clients: RelayBenchClients, tokens: int, work: Awaitable[object]
) -> _Result:
    began_at, spent_s = perf_counter(), server.cpu_s
    await work
    await clients.wait_for(tokens)
    result = tokens / (perf_counter() - began_at), (server.cpu_s - spent_s) / tokens
    clients.close()
    return result


async def relay(master: BenchServerProcess, node: ScriptedNode, streams: int, tokens: int, ahead: int) -> _Result:
    async def emit() -> None:
        for number in range(tokens):
            await clients.wait_for((number - ahead + 1) * streams)
            await node.step(number)

    clients = RelayBenchClients()
    await asyncio.gather(node.start(streams), clients.send_requests(master.address, streams, tokens))
    return await timed(master, clients, streams * tokens, emit())


async def stream(bare: BenchServerProcess, streams: int, tokens: int) -> _Result:
    clients = RelayBenchClients()
    return await timed(bare, clients, streams * tokens, clients.send_requests(bare.address, streams, tokens))


async def measure(master: BenchServerProcess, bare: BenchServerProcess) -> None:
    checkpoint = Checkpoint(ModelSettings())
    text = checkpoint.load_tokenizer().encode((Path(__file__).parents[2] / "LICENSE").read_text())
    rounds: dict[tuple[int, int], list[list[_Result]]] = {load: [] for load in LOADS}
    async with ScriptedNode.joined(master.address, checkpoint, text) as node:
        for load in LOADS * ROUNDS:
            results = [await relay(master, node, *load, ahead) for ahead in STEPS_AHEAD]
            rounds[load].append([*results, await stream(bare, *load)])
    print("| Streams | Tokens in each |", *(f"Steps ahead: {ahead} |" for ahead in STEPS_AHEAD), "Bare FastAPI |")
    print("|---" * (3 + len(STEPS_AHEAD)) + "|")
    for (streams, tokens), its_rounds in rounds.items():
        medians = (map(median, zip(*column, strict=True)) for column in zip(*its_rounds, strict=True))
        print(f"| {streams:,} | {tokens:,} |", *(f"{rate:,.0f}/s, {cpu_s * 1e6:.0f} µs |" for rate, cpu_s in medians))


if __name__ == "__main__":
    raise_open_files_limit()
    with (
        started("baton", "master", "--log-level=warning", "--node-timeout=600", "--port") as master,
        started("benchmarks.throughput.bare_fastapi") as bare,
    ):
        uvloop.run(measure(master, bare))
