"""The statistics of one target at one rate. Each summary is an entry of `results` in the JSON file."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, TypeAlias

import numpy as np

from baton.bench.target import BenchRequestResult, BenchTarget
from baton_common.scheduling.slo import SloLimits, tail_gap_s

Summary: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class BenchRound:
    timings: list[BenchRequestResult]
    duration_s: float  # from the first request's start to the last one's end


def summarize(target: BenchTarget, rate: float | None, rounds: list[BenchRound], limits: SloLimits) -> Summary:
    """Percentiles pool the successful requests of all rounds. A figure per second is the median over the rounds."""
    timings = [timing for each in rounds for timing in each.timings]
    succeeded = [timing for timing in timings if timing.error is None]
    streams = [timing for timing in succeeded if timing.times_s[-1] > timing.times_s[0]]
    speeds = [(timing.output_tokens - 1) / (timing.times_s[-1] - timing.times_s[0]) for timing in streams]

    def meets_slo(timing: BenchRequestResult) -> bool:
        return timing.error is None and limits.met_by(timing.times_s[0], timing.gaps_s)

    def per_second(amount: Callable[[BenchRequestResult], float]) -> list[float]:
        return [sum(map(amount, each.timings)) / each.duration_s for each in rounds]

    output_speeds = per_second(lambda timing: timing.output_tokens)
    prompt_tokens = sum(timing.prompt_tokens for timing in succeeded)
    return {
        "name": target.name,
        "url": target.server.url,
        "model": target.model,
        "prompts": target.form.name,
        "extra_body": target.extra_body,
        "rate": rate,
        "requests": len(timings),
        "failed": len(timings) - len(succeeded),
        "errors": dict(Counter(str(timing.error) for timing in timings if timing.error).most_common(10)),
        "short_answers": sum(timing.output_tokens < timing.request.output_tokens for timing in succeeded),
        "prompt_tokens": prompt_tokens,
        "cached_share": sum(timing.cached_tokens for timing in succeeded) / max(1, prompt_tokens),
        "output_tokens": sum(timing.output_tokens for timing in succeeded),
        "duration_s": sum(each.duration_s for each in rounds),
        "max_send_lag_s": max(timing.send_lag_s for timing in timings),
        "ttft_s": percentiles([timing.times_s[0] for timing in succeeded]),
        "itl_s": percentiles([gap_s for timing in streams for gap_s in timing.gaps_s]),
        "tail_gap_s": percentiles([tail_gap_s(timing.gaps_s) or 0 for timing in streams]),
        "latency_s": percentiles([timing.times_s[-1] for timing in succeeded]),
        "requests_per_second": median(per_second(lambda timing: timing.error is None)),
        "prompt_tokens_per_second": median(per_second(lambda timing: timing.prompt_tokens)),
        "output_tokens_per_second": median(output_speeds),
        "output_tokens_per_second_by_round": output_speeds,
        "stream_tokens_per_second": median(speeds) if speeds else None,
        "good_share": sum(map(meets_slo, timings)) / len(timings),
        "goodput": median(per_second(meets_slo)),
    }


def percentiles(values: Sequence[float]) -> dict[str, float] | None:
    if not values:
        return None
    return dict(zip(("p50", "p90", "p99"), np.percentile(values, (50, 90, 99)).tolist(), strict=True))
