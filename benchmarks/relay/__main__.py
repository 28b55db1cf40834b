"""The node makes a token for every stream in each step, and is never more than a few steps ahead of the clients."""

import asyncio
import socket
import subprocess
import sys
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median
from time import perf_counter, sleep
from typing import NamedTuple

import httpx
import psutil
import uvloop

from baton_common.checkpoint import Checkpoint
from baton_common.net.listeners import raise_open_files_limit
from baton_common.protocol.messages import Address
from baton_common.settings import ModelSettings
from benchmarks.relay.audience import Audience
from benchmarks.relay.node import ScriptedNode

ROUNDS = 2
LOADS = [*[(100, 100), (1000, 100)] * 3, (100, 8000)]  # streams, and tokens in each; the short ones vary most
STEPS_AHEAD = 8, 1  # at 1 the master writes each token by itself, and rests while the node works


class Server(NamedTuple):
    address: Address
    process: psutil.Process

    @property
    def cpu_s(self) -> float:
        return sum(self.process.cpu_times()[:2])


@contextmanager
def started(*arguments: str) -> Iterator[Server]:
    """The port is its last argument."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = Address(*probe.getsockname())
    with subprocess.Popen([sys.executable, "-m", *arguments, str(address.port)], stdout=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None and not is_alive(address):
                sleep(0.2)
            yield Server(address, psutil.Process(process.pid))
        finally:
            process.terminate()


def is_alive(address: Address) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"http://{address}/liveness", trust_env=False).is_success
    return False


async def timed(server: Server, audience: Audience, tokens: int, work: Awaitable[object]) -> tuple[float, float]:
    """Tokens a second, and the server's CPU time for each."""
    began_at, spent_s = perf_counter(), server.cpu_s
    await work
    await audience.has_heard(tokens)
    result = tokens / (perf_counter() - began_at), (server.cpu_s - spent_s) / tokens
    audience.leave()
    return result


async def relay(master: Server, node: ScriptedNode, streams: int, tokens: int, ahead: int) -> tuple[float, float]:
    async def emit() -> None:
        for number in range(tokens):
            await audience.has_heard((number - ahead + 1) * streams)
            await node.step(number)

    audience = Audience()
    await asyncio.gather(node.start(streams), audience.ask(master.address, streams, tokens))
    return await timed(master, audience, streams * tokens, emit())


async def stream(bare: Server, streams: int, tokens: int) -> tuple[float, float]:
    audience = Audience()
    return await timed(bare, audience, streams * tokens, audience.ask(bare.address, streams, tokens))


async def measure(master: Server, bare: Server) -> None:
    checkpoint = Checkpoint(ModelSettings())
    text = checkpoint.load_tokenizer().encode((Path(__file__).parents[2] / "LICENSE").read_text())
    rounds: dict[tuple[int, int], list[list[tuple[float, float]]]] = {load: [] for load in LOADS}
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
        started("benchmarks.relay.bare") as bare,
    ):
        uvloop.run(measure(master, bare))
