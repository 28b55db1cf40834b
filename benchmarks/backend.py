"""llama.cpp by itself and behind Baton: `GGUF=FILE python -m benchmarks.backend`, with `llama-server` on the PATH.

A process's speed depends on where its memory has landed, so each turn starts both anew.
"""

import os
import socket
import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from baton.bench.target import BenchTarget
from baton.client.api_client import ApiClient
from baton_common.net.endpoint import CALL_ERRORS, Endpoint
from baton_common.protocol.messages import Address
from baton_common.system.host import usable_cores
from benchmarks.speed import Load, measure
from benchmarks.subjects import own

TURNS, SLOTS, KV_TOKENS = 5, 16, 32768
PREFILL, ONE, MANY = Load(1, 512, 1, 3), Load(1, 32, 64, 3), Load(SLOTS, 16, 64, 1)


@contextmanager
def alone(file: str) -> Iterator[BenchTarget]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        endpoint = Endpoint(Address(*probe.getsockname()))
    flags = f"--port {endpoint.address.port} -t {usable_cores()} -np {SLOTS} -c {KV_TOKENS} --cache-ram 0 -kvu"
    with subprocess.Popen(["llama-server", "-m", file, *flags.split()], stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(*CALL_ERRORS):
                    if endpoint.status_of("/health", timeout_s=1) == 200:
                        break
                time.sleep(0.1)
            yield BenchTarget("llama.cpp", ApiClient(str(endpoint)), {}, 600)
        finally:
            server.terminate()


def turn(file: str) -> list[tuple[float, float, float]]:
    flags = "--backend=llama-cpp", f"--max-num-seqs={SLOTS}", f"--kv-tokens={KV_TOKENS}"
    with alone(file) as engine, own("Baton", file, *flags) as baton:
        results = [measure([engine, baton], load) for load in (PREFILL, ONE, MANY)]
    return [
        (
            PREFILL.prompt_tokens / prefill["ttft_s"]["p50"],
            one["stream_tokens_per_second"],
            many["output_tokens_per_second"],
        )
        for prefill, one, many in zip(*results, strict=True)
    ]


def compare(file: str) -> None:
    turns = [turn(file) for _ in range(TURNS)]
    print(f"{file}\n| Tokens a second | Prefill | One stream | 16 streams |\n|---|---|---|---|")
    for name, rates in zip(("llama.cpp", "Behind Baton"), zip(*turns, strict=True), strict=True):
        print(f"| {name} |", *(f"{statistics.median(column):.1f} |" for column in zip(*rates, strict=True)))
    ratios = zip(*([ours / theirs for theirs, ours in zip(*each, strict=True)] for each in turns), strict=True)
    print("| Ratio |", *(f"{statistics.median(each):.2f} ({min(each):.2f} to {max(each):.2f}) |" for each in ratios))


if __name__ == "__main__":
    for listed in os.environ.get("GGUF", "").split():
        compare(listed)
