"""The ITL of four streams while a long prompt is prefilled: `make bench-stall`.

The baseline is a 1+1 cluster without that prompt, whose nodes keep to their own halves of the cores.
"""

import asyncio
from contextlib import ExitStack
from itertools import pairwise
from time import perf_counter

import numpy as np

from baton.bench.target import BenchTarget
from baton.bench.workload import BenchRequest
from baton_common.system.host import usable_cores
from benchmarks.cluster import baton_target, peers

ROUNDS, STREAMS = 5, 4
STREAM, PROMPT = BenchRequest(0, 32, 300), BenchRequest(0, 2000, 1)
_SETTLING_S, _QUIET_S = 1.5, 6.0


async def gaps_s(target: BenchTarget, with_prompt: bool) -> list[float]:
    """The streams' gaps that overlap the long prompt's prefill, or without the prompt, a quiet period."""
    began_at = perf_counter()
    streams = [asyncio.create_task(target.send(STREAM, target.form.prompt_for(STREAM, ""))) for _ in range(STREAMS)]
    await asyncio.sleep(_SETTLING_S)
    from_s = perf_counter() - began_at
    await (target.send(PROMPT, target.form.prompt_for(PROMPT, "")) if with_prompt else asyncio.sleep(_QUIET_S))
    until_s = perf_counter() - began_at
    pairs = [pair for timing in await asyncio.gather(*streams) for pair in pairwise(timing.times_s)]
    return [later - earlier for earlier, later in pairs if later > from_s and earlier < until_s]


async def measure(baseline: BenchTarget, others: list[BenchTarget]) -> None:
    gaps = {target: list[float]() for target in (baseline, *others)}
    for target in gaps:
        await target.warm_up(None)
    for target in [*gaps] * ROUNDS:
        gaps[target] += await gaps_s(target, with_prompt=target is not baseline)
    print("| Gap between tokens | p50 | p99 | Against the first row |\n|---|---|---|---|")
    for target, its_gaps in gaps.items():
        p50, p99 = np.percentile(its_gaps, (50, 99))
        ratio = p99 / np.percentile(gaps[baseline], 99)
        print(f"| {target.name} | {p50 * 1e3:.0f} ms | {p99 * 1e3:.0f} ms | {ratio:.2f}x |")


def main() -> None:
    with ExitStack() as stack:
        pinned = baton_target("1+1 on its own cores, no prompt", f"--threads={usable_cores() // 2 or 1}")
        baseline, *clusters = map(
            stack.enter_context, [pinned, baton_target("1+1"), baton_target("unified", "--unified=1")]
        )
        asyncio.run(measure(baseline, clusters + peers()))


if __name__ == "__main__":
    main()
