"""What it costs the relay to keep connections through a master's crash: `make bench-handover`.

One master is started as `baton serve` starts it, with this process as its launcher, and the other by itself.
"""

import time
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import median

import psutil
import uvloop

from baton.launcher.children import ChildSpec
from baton.launcher.supervision.master_process import MasterProcess
from baton_common.checkpoint import Checkpoint
from baton_common.net.listeners import raise_open_files_limit
from baton_common.settings import ModelSettings
from benchmarks.cluster import free_address
from benchmarks.throughput.relay import STEPS_AHEAD, BenchServerProcess, ScriptedNode, is_alive, relay, started

LOADS = {(100, 100): 20, (1000, 100): 5}  # streams and tokens in each, and how many rounds
_FLAGS = "--log-level=warning", "--node-timeout=600"


async def measure(*masters: BenchServerProcess) -> None:
    checkpoint = Checkpoint(ModelSettings())
    text = checkpoint.load_tokenizer().encode((Path(__file__).parents[2] / "LICENSE").read_text())
    print("| Streams | Tokens in each |", *(f"Steps ahead: {ahead} |" for ahead in STEPS_AHEAD))
    print("|---" * (2 + len(STEPS_AHEAD)) + "|")
    async with AsyncExitStack() as stack:
        nodes = {
            each: await stack.enter_async_context(ScriptedNode.joined(each.address, checkpoint, text))
            for each in masters
        }

        async def ratio(order: int, *load: int) -> float:
            rates = {master: (await relay(master, nodes[master], *load))[0] for master in masters[::order]}
            return rates[masters[0]] / rates[masters[1]]

        for (streams, tokens), rounds in LOADS.items():
            ratios = [[await ratio((-1) ** n, streams, tokens, ahead) for n in range(rounds)] for ahead in STEPS_AHEAD]
            print(f"| {streams:,} | {tokens} |", *(f"{median(each):.2f} |" for each in ratios), flush=True)


if __name__ == "__main__":
    raise_open_files_limit()
    address = free_address()
    with (
        MasterProcess(lambda: ChildSpec("master", [*_FLAGS, f"--port={address.port}"], {}), 0) as launched,
        started("baton", "master", *_FLAGS, "--port") as alone,
    ):
        assert launched.process is not None
        while not is_alive(address):
            time.sleep(0.2)
        uvloop.run(measure(BenchServerProcess(address, psutil.Process(launched.process.pid)), alone))
