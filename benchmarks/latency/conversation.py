"""TTFT of a conversation's fifth turn, with the prefix cache and without: `make bench-conversation`."""

import random
import time
from statistics import median
from typing import NamedTuple

import httpx

from baton import LLM
from benchmarks.cluster import metric_total, serving

ROUNDS, TURNS = 3, 5
OPENING_TOKENS, MESSAGE_TOKENS, OUTPUT_TOKENS = 1700, 25, 50  # so that the last prompt has 2,000
_REPORT_S = 0.5  # time for the nodes' last reports to reach the master


class BenchTurnMeasurement(NamedTuple):
    ttft_s: float
    computed_tokens: float
    sent_bytes: float


def work_done(url: str) -> tuple[float, float]:
    time.sleep(_REPORT_S)
    metrics = httpx.get(f"{url}/metrics").text
    return metric_total(metrics, "baton_tokens_computed_total"), metric_total(metrics, "baton_kv_transfer_bytes_total")


def take_turn(url: str, history: list[int]) -> tuple[BenchTurnMeasurement, list[int]]:
    before = work_done(url)
    result = LLM(url=url).generate(history, max_tokens=OUTPUT_TOKENS, ignore_eos=True, temperature=0)
    computed, sent = (now - then for now, then in zip(work_done(url), before, strict=True))
    return BenchTurnMeasurement(result.ttft_s, computed - (OUTPUT_TOKENS - 1), sent), result.token_ids


def last_turns(warm_url: str, cold_url: str) -> tuple[BenchTurnMeasurement, BenchTurnMeasurement]:
    history = random.choices(range(1000, 40000), k=OPENING_TOKENS)
    for _ in range(TURNS - 1):
        history += take_turn(warm_url, history)[1] + random.choices(range(1000, 40000), k=MESSAGE_TOKENS)
    (warm, warm_output), (cold, cold_output) = take_turn(warm_url, history), take_turn(cold_url, history)
    assert warm_output == cold_output
    return warm, cold


def main() -> None:
    with serving() as (warm_url, _), serving("--no-prefix-cache") as (cold_url, _):
        rounds = [last_turns(warm_url, cold_url) for _ in range(ROUNDS)]
    print("| | First token | Prompt tokens computed | KV sent |\n|---|---|---|---|")
    for name, turns in zip(("With the cache", "Without"), zip(*rounds, strict=True), strict=True):
        ttft_s, computed, sent = map(median, zip(*turns, strict=True))
        print(f"| {name} | {ttft_s:.2f} s | {computed:,.0f} | {sent / 1e6:.1f} MB |")
    print("Ratios of the first token:", ", ".join(f"{cold.ttft_s / warm.ttft_s:.0f}x" for warm, cold in rounds))


if __name__ == "__main__":
    main()
