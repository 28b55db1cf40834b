"""Speed on one GPU, as a client sees it, against the card's own measured limits. It needs no network.

The weights are random, of Llama-3.1-8B's shape. They are written to GPU_MODEL, or else to a temporary folder. All
servers stand ready at once, on one copy of the weights, and take turns. Each figure is the median of five runs.
"""

import asyncio
import math
import os
import random
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

import torch
import triton.testing

from baton.bench.target import BenchRequestResult, BenchTarget
from baton.bench.workload import BenchRequest
from benchmarks.cluster import baton_target, given_flags
from benchmarks.random_model import HIDDEN, KV_WIDTH, LAYER_MATRICES, LAYERS, VOCAB_SIZE, save_random_model

RUNS, SHORT, LONG, ANSWER, CROWD = 5, 128, 8000, 256, 64
LAYER_WEIGHTS = LAYERS * sum(map(math.prod, LAYER_MATRICES.values()))
_PAIR = "--prefill=1", "--decode=1", "--local-prefill=never", "--kv-tokens=16384"
SERVERS = {
    "unified": ("--unified=1", "--kv-tokens=100000"),
    "CUDA IPC": _PAIR,
    "shared memory": (*_PAIR, "--kv-transport=shm"),
    "TCP": (*_PAIR, "--kv-transport=tcp"),
}
SAMPLINGS: dict[str, dict[str, Any]] = {
    "greedy": {},
    "top-p": {"temperature": 0.6, "top_p": 0.9},
    "top-k, a penalty, logprobs": {"temperature": 0.7, "top_k": 20, "presence_penalty": 0.5, "logprobs": 5},
}


def card_limits() -> tuple[float, float]:
    """Bytes a second that a large copy reads and writes, and the operations a second of a large bfloat16 matmul."""

    def seconds(work: Callable[[], object]) -> float:
        return float(triton.testing.do_bench(work, warmup=100, rep=500, return_mode="median")) / 1e3

    source, square = torch.randn(2, 1 << 28, device="cuda"), torch.randn(2, 8192, 8192, device="cuda").bfloat16()
    bandwidth = source.nbytes / seconds(lambda: source[1].copy_(source[0]))
    return bandwidth, 2 * 8192**3 / seconds(lambda: square[0] @ square[1].T)


def step_bytes(streams: int, context: float) -> float:
    """What a decode step must read: the layers, the LM head, and the KV."""
    return 2 * (LAYER_WEIGHTS + VOCAB_SIZE * HIDDEN + streams * context * LAYERS * 2 * KV_WIDTH)


def prefill_operations(tokens: int) -> float:
    """Of the layers' matmuls, and of causal attention."""
    return 2 * LAYER_WEIGHTS * tokens + 2 * LAYERS * HIDDEN * tokens**2


async def ask(target: BenchTarget, prompt_tokens: int, tokens: int, **options: Any) -> BenchRequestResult:
    prompt = random.choices(range(256, VOCAB_SIZE - 1), k=prompt_tokens)
    result = await target.send(BenchRequest(0, prompt_tokens, tokens), {"prompt": prompt, **options})
    assert (result.error, result.output_tokens, result.cached_tokens) == (None, tokens, 0), result
    return result


async def gap_s(target: BenchTarget, streams: int, prompt_tokens: int, **options: Any) -> float:
    """The mean gap in the middle half of the answers, when all of them are decoding."""
    gaps_s = []
    for _ in range(RUNS):
        results = await asyncio.gather(*(ask(target, prompt_tokens, ANSWER, **options) for _ in range(streams)))
        times_s = results[0].times_s
        gaps_s.append((times_s[3 * len(times_s) // 4] - times_s[len(times_s) // 4]) / (ANSWER / 2))
        assert len(times_s) > 0.97 * ANSWER, "the server sent tokens in bunches"
    return median(gaps_s)


async def token_times_s(target: BenchTarget, prompt_tokens: int) -> tuple[float, float]:
    """Until the first token, and the second."""
    runs = [(await ask(target, prompt_tokens, 3)).times_s for _ in range(1 + RUNS)][1:]
    return median(each[0] for each in runs), median(each[1] for each in runs)


async def measure(targets: dict[str, BenchTarget], bandwidth: float, matmul_rate: float) -> None:
    for target in targets.values():
        await target.warm_up(None)
    unified, loads = targets["unified"], [(1, SHORT, name) for name in SAMPLINGS]
    print("\n| Streams | Prompt | Sampling | Gap, ms | Tokens/s | Of the bandwidth |\n|--:|--:|---|--:|--:|--:|")
    for streams, prompt_tokens, name in [*loads, (1, LONG, "greedy"), (16, SHORT, "top-p"), (CROWD, SHORT, "top-p")]:
        step_s = await gap_s(unified, streams, prompt_tokens, **SAMPLINGS[name])
        share = step_bytes(streams, prompt_tokens + ANSWER / 2) / step_s / bandwidth
        print(
            f"| {streams} | {prompt_tokens:,} | {name} | {1e3 * step_s:.2f} | {streams / step_s:,.0f} | {share:.0%} |"
        )

    print("\n| Prompt | First token, ms | Tokens/s | Of the matmul rate |\n|--:|--:|--:|--:|")
    for prompt_tokens in (2000, LONG):
        first_s, unified_second_s = await token_times_s(unified, prompt_tokens)
        share = prefill_operations(prompt_tokens) / first_s / matmul_rate
        print(f"| {prompt_tokens:,} | {1e3 * first_s:.1f} | {prompt_tokens / first_s:,.0f} | {share:.0%} |")

    print(f"\n| Handoff of {LONG:,} tokens | First token, ms | Second, ms | Added, ms |\n|---|--:|--:|--:|")
    print(f"| None (unified) | {1e3 * first_s:.1f} | {1e3 * unified_second_s:.1f} | |")
    for name in list(targets)[1:]:
        first_s, second_s = await token_times_s(targets[name], LONG)
        print(f"| {name} | {1e3 * first_s:.1f} | {1e3 * second_s:.1f} | {1e3 * (second_s - unified_second_s):.1f} |")


def main() -> None:
    bandwidth, matmul_rate = card_limits()
    torch.cuda.empty_cache()
    print(
        f"{torch.cuda.get_device_name()}: {bandwidth / 1e12:.2f} TB/s, and {matmul_rate / 1e12:.0f} TFLOP/s in bfloat16"
    )
    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        model = save_random_model(
            Path(os.environ.get("GPU_MODEL") or stack.enter_context(tempfile.TemporaryDirectory()))
        )
        servers = [
            baton_target(name, str(model), "--device=cuda:0", *flags, *given_flags()) for name, flags in SERVERS.items()
        ]
        targets = dict(zip(SERVERS, threads.map(stack.enter_context, servers), strict=True))
        asyncio.run(measure(targets, bandwidth, matmul_rate))


if __name__ == "__main__":
    main()
