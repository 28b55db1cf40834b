"""What `--kv-cache-dir` saves after a restart, and when the pools are too small: `make bench-tiers`.

`PARTS` chooses one of the two. The folder is a temporary one, so `TMPDIR` decides which disk is measured.
"""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import httpx

from baton import LLM
from benchmarks.cluster import chosen, serving

RESTARTS, CONTEXT_TOKENS, MESSAGE_TOKENS, OUTPUT_TOKENS = 3, 4000, 25, 50
POOL_TOKENS, CONVERSATIONS, CLIENTS = 4096, 16, 4  # each conversation grows to half a pool, and there are two pools
OPENING_TOKENS, TURNS, TURN_MESSAGE_TOKENS, TURN_OUTPUT_TOKENS = 992, 9, range(64, 129), 32
_SAVE_S = 2.0


def text(tokens: int) -> list[int]:
    return random.choices(range(1000, 40000), k=tokens)


def scored_answer(url: str, prompt: list[int], cache_salt: str) -> tuple[float, list[Any]]:
    """Returns the TTFT, and the events' choices with their logprobs."""
    body = {"prompt": prompt, "max_tokens": 8, "seed": 0, "logprobs": 5, "stream": True, "cache_salt": cache_salt}
    with httpx.Client(timeout=600, trust_env=False) as client:
        began_at = time.perf_counter()
        with client.stream("POST", f"{url}/v1/completions", json=body) as reply:
            lines = [(time.perf_counter(), line) for line in reply.iter_lines() if '"tokens":["' in line]
    return lines[0][0] - began_at, [line.partition('"choices"')[2] for _, line in lines]


def drop_from_memory(folder: Path) -> None:
    """Has the system forget the files' contents, as after a reboot."""
    os.sync()
    for file in folder.glob("kv-*/*"):
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure_restart() -> None:
    print("| Read from | First token | Without the cache | Ratio |\n|---|---|---|---|")
    with TemporaryDirectory() as folder:
        with serving(flag := f"--kv-cache-dir={folder}") as (url, _):
            history = text(CONTEXT_TOKENS - OUTPUT_TOKENS)
            history += LLM(url=url).generate(history, max_tokens=OUTPUT_TOKENS, ignore_eos=True).token_ids
            time.sleep(_SAVE_S)
        for source in ("the system's file cache", "the disk") * RESTARTS:
            with serving(flag) as (url, _):
                if source == "the disk":
                    drop_from_memory(Path(folder))
                prompt = history + text(MESSAGE_TOKENS)
                (warm_s, warm), (cold_s, cold) = (
                    scored_answer(url, prompt, salt) for salt in ("", str(random.random()))
                )
            assert warm == cold
            print(f"| {source} | {warm_s:.2f} s | {cold_s:.1f} s | {cold_s / warm_s:.0f} |", flush=True)


class ReplayOutcome(NamedTuple):
    hit_share: float  # of the tokens that an earlier turn had computed
    turns_per_s: float
    histories: list[list[int]]


def replay(*flags: str) -> ReplayOutcome:
    """All conversations take a turn before any takes its next."""
    random.seed(0)
    histories, hits, reusable = [list[int]() for _ in range(CONVERSATIONS)], 0, 0
    with serving(f"--kv-tokens={POOL_TOKENS}", *flags) as (url, _), ThreadPoolExecutor(CLIENTS) as threads:
        llm, began_at = LLM(url=url), time.perf_counter()
        for turn in range(TURNS):
            reusable += sum(map(len, histories))
            prompts = [
                history + text(random.choice(TURN_MESSAGE_TOKENS) if turn else OPENING_TOKENS) for history in histories
            ]
            results = list(
                threads.map(
                    lambda prompt: llm.generate(prompt, max_tokens=TURN_OUTPUT_TOKENS, ignore_eos=True, temperature=0),
                    prompts,
                )
            )
            hits += sum(result.cached_tokens for result in results)
            histories = [prompt + result.token_ids for prompt, result in zip(prompts, results, strict=True)]
        return ReplayOutcome(hits / reusable, TURNS * CONVERSATIONS / (time.perf_counter() - began_at), histories)


def measure_replay() -> None:
    with TemporaryDirectory() as folder:
        tiered, plain = replay(f"--kv-cache-dir={folder}"), replay()
    assert tiered.histories == plain.histories
    print("| | Reusable tokens that hit | Turns a second |\n|---|---|---|")
    for name, outcome in (("With `--kv-cache-dir`", tiered), ("Without", plain)):
        print(f"| {name} | {outcome.hit_share:.1%} | {outcome.turns_per_s:.2f} |")
    print(f"Ratio: {tiered.turns_per_s / plain.turns_per_s:.1f}")


if __name__ == "__main__":
    parts = {"restart": measure_restart, "replay": measure_replay}
    for name in chosen("PARTS", parts):
        parts[name]()
