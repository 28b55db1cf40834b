"""Free prose with a draft model and without: `make bench-draft`. `MODEL` and `DRAFT` name the two models."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

from baton import LLM
from benchmarks.cluster import given_flags, serving

MODEL = os.environ.get("MODEL", "HuggingFaceTB/SmolLM2-1.7B-Instruct")
DRAFT = os.environ.get("DRAFT", "HuggingFaceTB/SmolLM2-135M-Instruct")
TOPICS = (
    "Write a story about a lighthouse keeper who finds something unexpected on the shore.",
    "Explain to a child why the seasons change.",
    "Describe a walk through an old market town on a rainy evening.",
    "Write an essay on whether cities should ban cars from their centres.",
    "Write a letter to a friend about your first week in a new job.",
)
LOADS = {
    "One stream, greedy": (1, 0.0, 128),
    "One stream, temperature 0.7": (1, 0.7, 128),
    "16 streams, temperature 0.7": (16, 0.7, 48),
}


def tokens_per_s(url: str, topic: str, streams: int, temperature: float, tokens: int) -> tuple[float, list[list[int]]]:
    """Returns the speed, the prefill's time included, and the outputs."""
    chats = [f"{topic}{f' This is version {number}.' * (streams > 1)}" for number in range(streams)]
    began_at = time.perf_counter()
    with ThreadPoolExecutor(streams) as threads:
        results = list(
            threads.map(partial(LLM(url=url).chat, max_tokens=tokens, temperature=temperature, seed=1), chats)
        )
    elapsed_s = time.perf_counter() - began_at
    return sum(each.completion_tokens for each in results) / elapsed_s, [each.token_ids for each in results]


def main() -> None:
    flags = MODEL, "--unified=1", "--kv-tokens=8192", "--no-prefix-cache", *given_flags()
    print("| Tokens a second | Plain | With the draft model | Ratio |\n|---|---|---|---|")
    with serving(*flags) as (plain_url, _), serving(*flags, f"--speculative-model={DRAFT}") as (draft_url, _):
        for name, load in LOADS.items():
            rounds = []
            for topic in TOPICS:
                (plain, expected), (drafted, outputs) = (
                    tokens_per_s(url, topic, *load) for url in (plain_url, draft_url)
                )
                assert outputs == expected
                rounds.append((plain, drafted, drafted / plain))
            plains, drafts, ratios = zip(*rounds, strict=True)
            spread = f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
            print(f"| {name} | {median(plains):.1f} | {median(drafts):.1f} | {spread} |", flush=True)


if __name__ == "__main__":
    main()
