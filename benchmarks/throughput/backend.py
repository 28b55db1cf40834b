"""llama.cpp alone and behind Baton: `GGUF=FILE make bench-backend`, with `llama-server` on the PATH.

A process's speed depends on where its memory has landed, so each round starts both anew.
"""

import os
import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from baton.bench.target import BenchTarget
from baton_common.net.endpoint import CALL_ERRORS, HttpEndpoint
from baton_common.system.host import usable_cores
from benchmarks.cluster import baton_target, free_address, target_at
from benchmarks.throughput.speed import ThroughputBenchLoad, measure

ROUNDS, SLOTS, KV_TOKENS = 5, 16, 32768
PREFILL, ONE, MANY = (
    ThroughputBenchLoad(1, 512, 1, 3),
    ThroughputBenchLoad(1, 32, 64, 3),
    ThroughputBenchLoad(SLOTS, 16, 64, 1),
)


@contextmanager
def bare_engine(file: str) -> Iterator[BenchTarget]:
    endpoint = HttpEndpoint(free_address())
    flags = f"--port {endpoint.address.port} -t {usable_cores()} -np {SLOTS} -c {KV_TOKENS} --cache-ram 0 -kvu"
    with subprocess.Popen(["llama-server", "-m", file, *flags.split()], stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(*CALL_ERRORS):
                    if endpoint.status_of("/health", timeout_s=1) == 200:
                        break
                time.sleep(0.1)
            yield target_at("llama.cpp", str(endpoint))
        finally:
            server.terminate()


def run_round(file: str) -> list[tuple[float, float, float]]:
    flags = "--backend=llama-cpp", f"--max-num-seqs={SLOTS}", f"--kv-tokens={KV_TOKENS}"
    with bare_engine(file) as engine, baton_target("Baton", file, *flags) as baton:
        results = [measure([engine, baton], load) for load in (PREFILL, ONE, MANY)]
    return [
        (PREFILL.prefill_speed(prefill), one["stream_tokens_per_second"], many["output_tokens_per_second"])
        for prefill, one, many in zip(*results, strict=True)
    ]


def compare(file: str) -> None:
    rounds = [run_round(file) for _ in range(ROUNDS)]
    print(f"{file}\n| Tokens a second | Prefill | One stream | 16 streams |\n|---|---|---|---|")
    for name, rates in zip(("llama.cpp", "Behind Baton"), zip(*rounds, strict=True), strict=True):
        print(f"| {name} |", *(f"{statistics.median(column):.1f} |" for column in zip(*rates, strict=True)))
    ratios = zip(*([ours / theirs for theirs, ours in zip(*each, strict=True)] for each in rounds), strict=True)
    print("| Ratio |", *(f"{statistics.median(each):.2f} ({min(each):.2f} to {max(each):.2f}) |" for each in ratios))


if __name__ == "__main__":
    for listed in os.environ.get("GGUF", "").split():
        compare(listed)
