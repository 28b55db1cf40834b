"""Prefill and decode throughput, beside that of the servers in `PEER`: `make bench-speed`."""

import asyncio
from contextlib import ExitStack
from typing import NamedTuple

from baton.bench.runner import BenchRun
from baton.bench.summary import Summary
from baton.bench.target import BenchTarget
from baton.bench.workload import BenchRequest
from baton_common.scheduling.slo import SloLimits
from benchmarks.cluster import baton_target, peers

CLUSTERS = {
    "unified": ["--unified=1"],
    "1+1": [],
    "unified, int8": ["--unified=1", "--quantization=int8"],
    "unified, int4": ["--unified=1", "--quantization=int4"],
}


class ThroughputBenchLoad(NamedTuple):
    streams: int
    prompt_tokens: int
    output_tokens: int
    rounds: int

    def prefill_speed(self, summary: Summary) -> float:
        return float(self.prompt_tokens / summary["ttft_s"]["p50"])


LOADS = (
    ThroughputBenchLoad(1, 512, 1, 7),
    ThroughputBenchLoad(1, 32, 64, 7),
    ThroughputBenchLoad(16, 16, 64, 5),
    ThroughputBenchLoad(1, 4096, 64, 3),
)


def measure(targets: list[BenchTarget], load: ThroughputBenchLoad) -> list[Summary]:
    benchmark = BenchRun(targets, {None: [BenchRequest(0, load.prompt_tokens, load.output_tokens)] * load.streams})
    asyncio.run(benchmark.run(None, load.rounds, None))
    summaries = benchmark.summaries(SloLimits())
    assert not any(summary["failed"] or summary["short_answers"] for summary in summaries), summaries
    return summaries


def compare(clusters: dict[str, list[str]]) -> None:
    with ExitStack() as stack:
        targets = peers() + [stack.enter_context(baton_target(name, *flags)) for name, flags in clusters.items()]
        results = [measure(targets, load) for load in LOADS]
    print("| Tokens a second | Prefill | One stream | 16 streams | Prefill of 4,096 | One stream after it |")
    print("|---|---|---|---|---|---|")
    for prefill, one, many, long in zip(*results, strict=True):
        rates = [LOADS[0].prefill_speed(prefill), one["stream_tokens_per_second"], many["output_tokens_per_second"]]
        rates += [LOADS[-1].prefill_speed(long), long["stream_tokens_per_second"]]
        print(f"| {one['name']} |", *(f"{rate:,.{int(rate < 100)}f} |" for rate in rates))


if __name__ == "__main__":
    compare(CLUSTERS)
