"""The fifth turn of a conversation, with the prefix cache and without: `python -m benchmarks.conversation`."""

import random
import time
from statistics import median
from typing import NamedTuple

import httpx
from prometheus_client.parser import text_string_to_metric_families

from baton import LLM
from benchmarks.cluster import serving

ROUNDS, TURNS = 3, 5
OPENING_TOKENS, MESSAGE_TOKENS, ANSWER_TOKENS = 1700, 25, 50  # so that the last prompt has 2,000
_REPORT_S = 0.5  # for the nodes' last word to reach the master


class Turn(NamedTuple):
    ttft_s: float
    computed_tokens: float
    sent_bytes: float


def work(url: str) -> tuple[float, float]:
    time.sleep(_REPORT_S)
    families = text_string_to_metric_families(httpx.get(f"{url}/metrics").text)
    totals = {family.name: sum(sample.value for sample in family.samples) for family in families}
    return totals["baton_tokens_computed"], totals["baton_kv_transfer_bytes"]


def take_turn(url: str, log: list[int]) -> tuple[Turn, list[int]]:
    before = work(url)
    result = LLM(url=url).generate(log, max_tokens=ANSWER_TOKENS, ignore_eos=True, temperature=0)
    computed, sent = (now - then for now, then in zip(work(url), before, strict=True))
    return Turn(result.ttft_s, computed - (ANSWER_TOKENS - 1), sent), result.token_ids


def last_turns(warm_url: str, cold_url: str) -> tuple[Turn, Turn]:
    log = random.choices(range(1000, 40000), k=OPENING_TOKENS)
    for _ in range(TURNS - 1):
        log += take_turn(warm_url, log)[1] + random.choices(range(1000, 40000), k=MESSAGE_TOKENS)
    (warm, warm_answer), (cold, cold_answer) = take_turn(warm_url, log), take_turn(cold_url, log)
    assert warm_answer == cold_answer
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
