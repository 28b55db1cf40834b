"""The pause that a client sees when its decode node is killed or drained: `make bench-failover`.

The cluster has a prefill node and two decode nodes, with one thread each. A lost node is replaced only after the
measurement, so that its start takes no core. Recomputing is timed within the pause itself, as the CPU time of the
prefill node's step loop, since the machine's speed drifts by more than the rest of a failover takes.
"""

import os
import random
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple

import httpx
import psutil

from benchmarks.cluster import free_address, metric_total

ROUNDS = 5
LOADS = [(1, 64), (1, 512), (1, 2000), (8, 64)]  # streams, and tokens in each prompt
TOKENS_BEFORE = 8


class FailoverBenchCluster(ExitStack):
    def __init__(
        self,
        decoders: int = 2,
        node_flags: Sequence[str] = ("--threads=1",),
        master_flags: Sequence[Sequence[str]] = ((),),  # for each master
    ) -> None:
        super().__init__()
        self._size, self._node_flags, self.clients = (
            1 + decoders,
            [*node_flags, "--kv-tokens=8192"],
            list[httpx.Client](),
        )
        for flags in master_flags:
            url = f"http://{(address := free_address())}"
            self.clients.append(self.enter_context(httpx.Client(base_url=url, timeout=600, trust_env=False)))
            self._node_flags.append(f"--master={url}")
            self._start("master", f"--port={address.port}", "--stream-keep-alive=600", *flags)  # each event is a token
        self.client = self.clients[0]
        self.add_nodes("prefill", *["decode"] * decoders)

    def nodes(self) -> list[dict[str, Any]]:
        with suppress(httpx.TransportError):
            return list(self.client.get("/cluster").json()["nodes"])
        return []

    def prefill_work(self) -> tuple[float, float]:
        """The CPU seconds of the prefill node's main thread, and the tokens that the node has computed."""
        (pid,) = (node["pid"] for node in self.nodes() if node["role"] == "prefill")
        (loop,) = (thread for thread in psutil.Process(pid).threads() if thread.id == pid)
        tokens = metric_total(self.client.get("/metrics").text, "baton_tokens_computed_total", role="prefill")
        return loop.user_time + loop.system_time, tokens

    def add_nodes(self, *roles: str) -> None:
        for role in roles:
            self._start(role, *self._node_flags)
        while len(self.nodes()) < self._size or any(node["running"] for node in self.nodes()):
            time.sleep(0.1)

    def _start(self, *arguments: str) -> None:
        command = [sys.executable, "-m", "baton", *arguments, "--log-level=error"]
        self.callback(self.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL)).kill)


@contextmanager
def streaming(client: httpx.Client, streams: int, prompt_tokens: int) -> Iterator[list[list[float]]]:
    """Runs the streams during the block, and yields for each a growing list of its tokens' arrival times."""

    def read(times: list[float]) -> None:
        prompt = random.choices(range(1000, 40000), k=prompt_tokens)
        request = {"prompt": prompt, "max_tokens": 4000, "ignore_eos": True, "stream": True}
        with client.stream("POST", "/v1/completions", json=request) as reply:
            for line in filter(lambda line: line.startswith("data:"), reply.raise_for_status().iter_lines()):
                assert '"choices"' in line, line
                times.append(time.perf_counter())
                if done:
                    return

    done, all_times = False, [list[float]() for _ in range(streams)]
    with ThreadPoolExecutor(streams) as threads:
        readers = [threads.submit(read, times) for times in all_times]
        try:
            yield all_times
        finally:
            done = True
    for reader in readers:
        reader.result()


class FailoverPause(NamedTuple):
    longest_s: float  # the longest gap between two tokens of any stream
    usual_s: float  # the median gap just before the signal
    recompute_s: float
    recomputed_tokens: float


def measure_pause(
    cluster: FailoverBenchCluster, stop_signal: signal.Signals, streams: int, prompt_tokens: int
) -> FailoverPause:
    def wait_for_tokens(counts: list[int]) -> None:
        while any(len(times) < count + TOKENS_BEFORE for times, count in zip(all_times, counts, strict=True)):
            time.sleep(0.01)

    with streaming(cluster.client, streams, prompt_tokens) as all_times:
        wait_for_tokens([0] * streams)
        victim = max((node for node in cluster.nodes() if node["role"] == "decode"), key=lambda node: node["running"])
        before, counts = cluster.prefill_work(), list(map(len, all_times))
        os.kill(victim["pid"], stop_signal)
        while victim["id"] in [node["id"] for node in cluster.nodes()]:
            time.sleep(0.05)
        wait_for_tokens(list(map(len, all_times)))
        after = cluster.prefill_work()
    cluster.add_nodes("decode")
    gaps = [[later - earlier for earlier, later in pairwise(times)] for times in all_times]
    longest_s = max(max(own[count - 1 :]) for own, count in zip(gaps, counts, strict=True))
    usual_s = median(own[count - 2] for own, count in zip(gaps, counts, strict=True))
    return FailoverPause(longest_s, usual_s, after[0] - before[0], after[1] - before[1])


def spread(values: list[float]) -> str:
    return f"{median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def main() -> None:
    print("| streams | prompt | usual gap | tokens recomputed | recompute | SIGKILL | beyond recompute | drain |")
    print("|---" * 8 + "|")
    with FailoverBenchCluster() as cluster:
        for load in LOADS:
            rounds = []
            for _ in range(ROUNDS):
                killed_s, usual_s, recompute_s, tokens = measure_pause(cluster, signal.SIGKILL, *load)
                drained_s = measure_pause(cluster, signal.SIGTERM, *load).longest_s
                rounds.append((usual_s, tokens, recompute_s, killed_s, killed_s - recompute_s, drained_s))
            cells = [*map(str, load), *(spread(list(column)) for column in zip(*rounds, strict=True))]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
