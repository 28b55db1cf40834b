"""Tokens a second, beside those of the servers in `PEER`: `python -m benchmarks.speed`."""

import asyncio
from contextlib import ExitStack
from typing import NamedTuple

from baton.bench.runner import BenchRun
from baton.bench.summary import Summary
from baton.bench.target import BenchTarget
from baton.bench.workload import BenchRequest
from baton_common.scheduling.slo import SloLimits
from benchmarks.subjects import own, peers

CLUSTERS = {
    "unified": ["--unified=1"],
    "1+1": [],
    "unified, int8": ["--unified=1", "--quantization=int8"],
    "unified, int4": ["--unified=1", "--quantization=int4"],
}


class Load(NamedTuple):
    streams: int
    prompt_tokens: int
    output_tokens: int
    rounds: int


LOADS = Load(1, 512, 1, 7), Load(1, 32, 64, 7), Load(16, 16, 64, 5), Load(1, 4096, 64, 3)


def measure(subjects: list[BenchTarget], load: Load) -> list[Summary]:
    trial = BenchRun(subjects, {None: [BenchRequest(0, load.prompt_tokens, load.output_tokens)] * load.streams})
    asyncio.run(trial.run(None, load.rounds, None))
    summaries = trial.summaries(SloLimits())
    assert not any(summary["failed"] or summary["short_answers"] for summary in summaries), summaries
    return summaries


def compare(clusters: dict[str, list[str]]) -> None:
    with ExitStack() as stack:
        subjects = peers() + [stack.enter_context(own(name, *flags)) for name, flags in clusters.items()]
        results = [measure(subjects, load) for load in LOADS]
    print("| Tokens a second | Prefill | One stream | 16 streams | Prefill of 4,096 | One stream after it |")
    print("|---|---|---|---|---|---|")
    for prefill, one, many, long in zip(*results, strict=True):
        rates = (
            LOADS[0].prompt_tokens / prefill["ttft_s"]["p50"],
            one["stream_tokens_per_second"],
            many["output_tokens_per_second"],
            LOADS[-1].prompt_tokens / long["ttft_s"]["p50"],
            long["stream_tokens_per_second"],
        )
        print(f"| {one['name']} |", *(f"{rate:,.{int(rate < 100)}f} |" for rate in rates))


if __name__ == "__main__":
    compare(CLUSTERS)
