"""Latency against load, and goodput, on Azure's conversation trace in `TRACE`: `python -m benchmarks.load`.

Goodput is the highest rate at which nine requests in ten meet their limits. The rate climbs a ladder, which gives the
curves, and the rung on which a server first fails is then bisected.
"""

import asyncio
import os
from contextlib import ExitStack
from pathlib import Path

from baton.bench.runner import BenchRun
from baton.bench.settings import TrafficSettings
from baton.bench.summary import Summary
from baton.bench.target import BenchTarget
from baton.terminal.charts import Chart, ChartImage
from baton_common.scheduling.slo import SloLimits
from benchmarks.subjects import own, peers

LIMITS = SloLimits(ttft_s=10, itl_s=0.3)
RATES = [float(rate) for rate in os.environ.get("RATES", "0.45 0.7 1.1 1.7 2.6").split()]
PLOT = Path(__file__).parents[1] / "docs" / "load.svg"
_BISECTIONS, _GOOD_SHARE = 2, 0.9
_PANELS = {
    "Within limits, %": lambda summary: 100 * summary["good_share"],
    "First token p90, s (limit 10)": lambda summary: summary["ttft_s"]["p90"],
    "Longest tenth of gaps p90, s (limit 0.3)": lambda summary: summary["tail_gap_s"]["p90"],
    "Whole answer p90, s": lambda summary: summary["latency_s"]["p90"],
}


def replay(subjects: list[BenchTarget], rates: list[float]) -> list[Summary]:
    trace = Path(os.environ["TRACE"])
    traffic = TrafficSettings(requests=40, rate=list(map(str, rates)), trace=trace, skip=2000, length_divisor=4)
    trial = BenchRun(subjects, traffic.loads())
    asyncio.run(trial.run(None, 1, None))
    return trial.summaries(LIMITS)


def goodput(subject: BenchTarget, curves: list[Summary]) -> str:
    failed = [each["rate"] for each in curves if each["name"] == subject.name and each["good_share"] < _GOOD_SHARE]
    if not failed or failed[0] == RATES[0]:
        return f"under {RATES[0]}" if failed else f"over {RATES[-1]}"
    low, high = RATES[RATES.index(failed[0]) - 1], failed[0]
    for _ in range(_BISECTIONS):
        rate = (low * high) ** 0.5
        low, high = (rate, high) if replay([subject], [rate])[0]["good_share"] >= _GOOD_SHARE else (low, rate)
    return f"{low:.2f}"


def main() -> None:
    if "TRACE" not in os.environ:
        print("Goodput is left out, since TRACE names no file.")
        return
    picture, limits = ChartImage(PLOT), (f"--ttft-slo={LIMITS.ttft_s}", f"--itl-slo={LIMITS.itl_s}")
    with ExitStack() as stack:
        clusters = own("Baton 1+1", *limits), own("Baton unified", "--unified=1", *limits)
        subjects = [*map(stack.enter_context, clusters), *peers()]
        curves = replay(subjects, RATES)
        picture.draw(Chart([(each["name"], each["rate"], each) for each in curves], "Requests a second", _PANELS))
        rows = [f"| {subject.name} | {goodput(subject, curves)} |" for subject in subjects]
    print("| | Goodput, requests a second |\n|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
