"""The node makes one token for every stream in a step, and stays two steps ahead of what the clients have heard."""

import asyncio
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median
from time import perf_counter, sleep

import httpx
import psutil
import uvloop

from baton.bench.sending import allow_many_connections
from benchmarks.relay.audience import Audience
from benchmarks.relay.node import ScriptedNode
from common.checkpoint import Checkpoint
from common.messages import Address
from common.settings import ModelSettings

ROUNDS = 3
LOADS = [(100, 100), (1000, 100), (1000, 1000), (100, 1000), (100, 8000)]  # streams, and tokens in each
_STEPS_AHEAD = 2


@contextmanager
def master() -> Iterator[tuple[Address, psutil.Process]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = Address(*probe.getsockname())
    command = [sys.executable, "-m", "baton", "master", f"--port={address.port}", "--log-level=warning"]
    with subprocess.Popen(command) as process:
        try:
            while process.poll() is None and not is_alive(address):
                sleep(0.2)
            yield address, psutil.Process(process.pid)
        finally:
            process.terminate()


def is_alive(address: Address) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"http://{address}/liveness", trust_env=False).is_success
    return False


async def relay(address: Address, process: psutil.Process, node: ScriptedNode, load: tuple[int, int]) -> list[float]:
    """Tokens a second and the master's CPU time for each, from the first token to the last."""
    (streams, tokens), audience = load, Audience()
    await asyncio.gather(node.start(streams), *(audience.ask(address, tokens) for _ in range(streams)))
    began_at, spent_s = perf_counter(), sum(process.cpu_times()[:2])
    for number in range(tokens):
        await audience.has_heard((number - _STEPS_AHEAD + 1) * streams)
        await node.step(number)
    await audience.has_heard(streams * tokens)
    duration_s, cpu_s = perf_counter() - began_at, sum(process.cpu_times()[:2]) - spent_s
    audience.leave()
    return [streams * tokens / duration_s, cpu_s / (streams * tokens)]


async def measure(address: Address, process: psutil.Process) -> None:
    checkpoint = Checkpoint(ModelSettings())
    text = checkpoint.load_tokenizer().encode((Path(__file__).parents[2] / "LICENSE").read_text())
    async with ScriptedNode.joined(address, checkpoint, text) as node:
        rounds = [[await relay(address, process, node, load) for load in LOADS] for _ in range(ROUNDS)]
    print("| Streams | Tokens in each | Tokens a second | The master's CPU time for a token |\n|---|---|---|---|")
    for (streams, tokens), *results in zip(LOADS, *rounds, strict=True):
        rate, cpu_s = map(median, zip(*results, strict=True))
        print(f"| {streams:,} | {tokens:,} | {rate:,.0f} | {cpu_s * 1e6:.0f} µs |")


if __name__ == "__main__":
    allow_many_connections()
    with master() as (address, process):
        uvloop.run(measure(address, process))
