"""What a schema, penalties or logprobs cost 16 streams: `python -m benchmarks.steering`.

The loads take turns, in another order each round. Each round gives one ratio to its own plain load.
"""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from time import perf_counter
from typing import Any

import httpx

from benchmarks.cluster import serving

ROUNDS, STREAMS, NEW_TOKENS = 13, 16, 32

_TEXT, _NUMBER = {"type": "string"}, {"type": "integer", "minimum": 0}
_FIELDS = {"name": _TEXT, "age": _NUMBER, "mood": {"enum": ["calm", "busy"]}, "story": _TEXT}
_PERSON = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS), "additionalProperties": False}
_PEOPLE = {"type": "array", "items": _PERSON, "minItems": 20}  # no answer ends early, so each token needs its mask
LOADS: dict[str, dict[str, Any]] = {
    "plain": {},
    "JSON schema": {"structured_outputs": {"json": _PEOPLE}},
    "three penalties": {"presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.1},
    "logprobs, 5 alternatives": {"logprobs": 5},
}


def tokens_per_s(client: httpx.Client, options: dict[str, Any]) -> float:
    def stream(seed: int) -> None:
        request = {"prompt": "Twenty people, as JSON:", "max_tokens": NEW_TOKENS, "seed": seed, "ignore_eos": True}
        reply = client.post("/v1/completions", json={**request, **options, "stream": True}).raise_for_status()
        *_, last = events = [line for line in reply.iter_lines() if line.startswith("data: {")]
        assert (len(events), json.loads(last[6:])["choices"][0]["finish_reason"]) == (NEW_TOKENS, "length")

    with ThreadPoolExecutor(STREAMS) as threads:
        began = perf_counter()
        list(threads.map(stream, random.sample(range(10**6), STREAMS)))
        return STREAMS * NEW_TOKENS / (perf_counter() - began)


def main() -> None:
    print("| cluster | load | tokens a second | of plain, median | least | most |\n|---|---|---|---|---|---|")
    for cluster, flags in {"1+1": [], "--unified 1": ["--unified=1"]}.items():
        with serving(*flags) as (url, _), httpx.Client(base_url=url, timeout=600, trust_env=False) as client:
            tokens_per_s(client, {})
            orders = [random.sample(list(LOADS), len(LOADS)) for _ in range(ROUNDS)]
            rounds = [{load: tokens_per_s(client, LOADS[load]) for load in order} for order in orders]
        for load in LOADS:
            speed, ratios = median(row[load] for row in rounds), [row[load] / row["plain"] for row in rounds]
            print(
                f"| {cluster} | {load} | {speed:.0f} | {median(ratios):.3f} | {min(ratios):.2f} | {max(ratios):.2f} |"
            )


if __name__ == "__main__":
    main()
