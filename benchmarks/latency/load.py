"""Latency against load, and goodput, on Azure's conversation trace in `TRACE`: `make bench-load`.

Goodput is the highest rate at which nine requests in ten meet the SLO. Each of `RATES` is run, which gives the curves,
and the interval in which a server first fails is then bisected.
"""

import asyncio
import os
from contextlib import ExitStack
from pathlib import Path

from baton.bench.report import MIN_ATTAINMENT
from baton.bench.runner import BenchRun
from baton.bench.settings import TrafficSettings
from baton.bench.summary import Summary
from baton.bench.target import BenchTarget
from baton.terminal.charts import Chart, ChartImage
from baton_common.scheduling.slo import SloLimits
from benchmarks.cluster import baton_target, peers

LIMITS = SloLimits(ttft_s=10, itl_s=0.3)
RATES = [float(rate) for rate in os.environ.get("RATES", "0.45 0.7 1.1 1.7 2.6").split()]
PLOT = Path(__file__).parents[2] / "docs" / "load.svg"
_BISECTIONS = 2
_PANELS = {
    "Within limits, %": lambda summary: 100 * summary["good_share"],
    "First token p90, s (limit 10)": lambda summary: summary["ttft_s"]["p90"],
    "Longest tenth of gaps p90, s (limit 0.3)": lambda summary: summary["tail_gap_s"]["p90"],
    "Whole answer p90, s": lambda summary: summary["latency_s"]["p90"],
}


def replay(targets: list[BenchTarget], rates: list[float]) -> list[Summary]:
    trace = Path(os.environ["TRACE"])
    traffic = TrafficSettings(requests=40, rate=list(map(str, rates)), trace=trace, skip=2000, length_divisor=4)
    benchmark = BenchRun(targets, traffic.loads())
    asyncio.run(benchmark.run(None, 1, None))
    return benchmark.summaries(LIMITS)


def goodput(target: BenchTarget, curves: list[Summary]) -> str:
    failed = [each["rate"] for each in curves if each["name"] == target.name and each["good_share"] < MIN_ATTAINMENT]
    if not failed or failed[0] == RATES[0]:
        return f"under {RATES[0]}" if failed else f"over {RATES[-1]}"
    low, high = RATES[RATES.index(failed[0]) - 1], failed[0]
    for _ in range(_BISECTIONS):
        rate = (low * high) ** 0.5
        low, high = (rate, high) if replay([target], [rate])[0]["good_share"] >= MIN_ATTAINMENT else (low, rate)
    return f"{low:.2f}"


def main() -> None:
    if "TRACE" not in os.environ:
        print("Goodput is left out, since TRACE names no file.")
        return
    plot, limits = ChartImage(PLOT), (f"--ttft-slo={LIMITS.ttft_s}", f"--itl-slo={LIMITS.itl_s}")
    with ExitStack() as stack:
        clusters = baton_target("Baton 1+1", *limits), baton_target("Baton unified", "--unified=1", *limits)
        targets = [*map(stack.enter_context, clusters), *peers()]
        curves = replay(targets, RATES)
        plot.draw(Chart([(each["name"], each["rate"], each) for each in curves], "Requests a second", _PANELS))
        rows = [f"| {target.name} | {goodput(target, curves)} |" for target in targets]
    print("| | Goodput, requests a second |\n|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
