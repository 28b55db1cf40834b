"""What a replica saves at a failover, and what it costs meanwhile: `make bench-replica`.

`PARTS` chooses one of the two. For the cost, two masters share the same nodes, and one has `--no-kv-replication`.
"""

import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise, repeat
from statistics import fmean, median, stdev
from typing import NamedTuple

import httpx

from baton_common.scheduling.slo import SloLimits
from benchmarks.cluster import chosen, metric_total
from benchmarks.latency.failover import FailoverBenchCluster, streaming

PAUSE_ROUNDS, PROMPT_TOKENS, OUTPUT_TOKENS = 2, 2000, 2000
COST_ROUNDS, STREAMS, STREAM_PROMPT_TOKENS, STREAM_OUTPUT_TOKENS = 12, 8, 128, 256
_NEIGHBOURS = 7


def token_times(client: httpx.Client, prompt_tokens: int, output_tokens: int) -> list[float]:
    """The time of the request, and then of each token."""
    body = {"prompt": random.choices(range(1000, 40000), k=prompt_tokens), "max_tokens": output_tokens}
    times = [time.perf_counter()]
    with client.stream("POST", "/v1/completions", json={**body, "ignore_eos": True, "stream": True}) as reply:
        return times + [
            time.perf_counter() for line in reply.raise_for_status().iter_lines() if line.startswith("data: {")
        ]


def pause_s(cluster: FailoverBenchCluster) -> float:
    """The node is killed at a random point between two copies."""
    with streaming(cluster.client, 1, PROMPT_TOKENS) as (times,):
        goal = OUTPUT_TOKENS + random.randrange(64)
        while len(times) < goal:
            time.sleep(0.02)
        (victim,) = (node for node in cluster.nodes() if node["role"] == "decode" and node["running"])
        os.kill(victim["pid"], signal.SIGKILL)
        while len(times) < goal + 20:
            time.sleep(0.02)
    cluster.add_nodes("decode")
    return max(later - earlier for earlier, later in pairwise(times[goal - 1 :]))


def measure_pauses() -> None:
    print("| Decode nodes | Pause | A prefill of the same length | Ratio |\n|---|---|---|---|")
    for decoders in (1, 2):
        with FailoverBenchCluster(decoders, node_flags=()) as cluster:
            for _ in range(PAUSE_ROUNDS):
                paused_s = pause_s(cluster)
                sent_at, first_at = token_times(cluster.client, PROMPT_TOKENS + OUTPUT_TOKENS, 1)
                prefill_s = first_at - sent_at
                print(f"| {decoders} | {paused_s:.2f} s | {prefill_s:.1f} s | {prefill_s / paused_s:.0f} |", flush=True)


class LoadOutcome(NamedTuple):
    goodput: float  # output tokens a second, of the streams that meet the default SLOs
    stalled_share: float  # of the time: what steps took beyond the median of their neighbours, which no drift affects


def run_load(client: httpx.Client) -> LoadOutcome:
    began_at = time.perf_counter()
    with ThreadPoolExecutor(STREAMS) as threads:
        streams = list(
            threads.map(token_times, [client] * STREAMS, repeat(STREAM_PROMPT_TOKENS), repeat(STREAM_OUTPUT_TOKENS))
        )
    elapsed_s = time.perf_counter() - began_at
    waits_s = [[later - earlier for earlier, later in pairwise(times)] for times in streams]
    met = sum(SloLimits().met_by(ttft_s, gaps_s) for ttft_s, *gaps_s in waits_s)
    _, *gaps_s = max(waits_s)  # of the stream that began last, and so saw no prefill
    usual_s = sum(median(gaps_s[max(0, at - _NEIGHBOURS) : at + _NEIGHBOURS + 1]) for at in range(len(gaps_s)))
    return LoadOutcome(met * STREAM_OUTPUT_TOKENS / elapsed_s, 1 - usual_s / sum(gaps_s))


def mean_and_error(values: list[float]) -> str:
    return f"{fmean(values):.1%} ± {stdev(values) / len(values) ** 0.5:.1%}"


def measure_cost() -> None:
    with FailoverBenchCluster(1, node_flags=(), master_flags=((), ("--no-kv-replication",))) as cluster:
        run_load(cluster.client)  # the pools' memory is committed on first use
        rounds = []
        for number in range(COST_ROUNDS):
            outcomes = {client: run_load(client) for client in cluster.clients[:: -1 if number % 2 else 1]}
            rounds.append([outcomes[client] for client in cluster.clients])
        copied_bytes = metric_total(cluster.client.get("/metrics").text, "baton_kv_copy_bytes_total", purpose="replica")
    print("Goodput lost to replicas:", mean_and_error([1 - on.goodput / off.goodput for on, off in rounds]))
    print("Time stalled by them:", mean_and_error([on.stalled_share - off.stalled_share for on, off in rounds]))
    print(f"Copied in a round: {copied_bytes / (1 + COST_ROUNDS) / 1e6:.0f} MB")


if __name__ == "__main__":
    parts = {"pause": measure_pauses, "cost": measure_cost}
    for name in chosen("PARTS", parts):
        parts[name]()
