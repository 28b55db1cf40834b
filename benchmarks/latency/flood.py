"""One API key's TTFT while another floods the cluster: `make bench-flood`.

The flood keeps 128 requests open, twice what a node holds. The other key sends one request at a time. `LAYOUTS` and
`FLOODS` choose among the cases, and `ARGS` has flags for the clusters.
"""

import asyncio
import random
import tempfile
from pathlib import Path

import numpy as np

from baton.bench.target import BenchTarget
from baton.bench.workload import BenchRequest
from baton.client.api_client import ApiClient
from baton_common.net.race import race
from benchmarks.cluster import chosen, given_flags, serving

FLOOD_REQUESTS, SAMPLES = 128, 30
OWN = BenchRequest(0, 512, 2)  # with one output token it would need no decode node
# The tokens of the flood's prompts, and the fewest of its outputs. The one loads prefill, and the other decode.
FLOODS = {"prompts": (256, 32), "streams": (16, 200)}
LAYOUTS = {"1+1": [], "unified": ["--unified=1"]}
_KEYS = 'version = 1\nkeys = {flood = {key = "flood"}, other = {key = "other"}}'
_SETTLING_S, _PAUSE_S = 15.0, 0.5


async def ttfts_s(target: BenchTarget, samples: int) -> list[float]:
    times_s = []
    for _ in range(samples):
        await asyncio.sleep(random.uniform(0, _PAUSE_S))
        timing = await target.send(OWN, target.form.prompt_for(OWN, ""))
        assert timing.error is None, timing.error
        times_s.append(timing.times_s[0])
    return times_s


async def flood(target: BenchTarget, prompt_tokens: int, output_tokens: int) -> None:
    async def keep_asking() -> None:
        while True:
            request = BenchRequest(0, prompt_tokens, random.randint(output_tokens, 3 * output_tokens))
            timing = await target.send(request, target.form.prompt_for(request, ""))
            assert timing.error is None, timing.error

    await asyncio.gather(*(keep_asking() for _ in range(FLOOD_REQUESTS)))


async def measure(layout: str, url: str) -> None:
    flooder, other = (BenchTarget(key, ApiClient(url, key), {}, 3600) for key in ("flood", "other"))
    for target in (flooder, other):
        await target.warm_up(None)
    alone = np.percentile(await ttfts_s(other, SAMPLES), (50, 90))

    async def during_flood(kind: str) -> None:
        await asyncio.sleep(_SETTLING_S)
        flooded = np.percentile(await ttfts_s(other, SAMPLES), (50, 90))
        cells = [f"{p50:.2f} s, {p90:.2f} s" for p50, p90 in (alone, flooded)]
        print(f"| {layout} | {kind} | {' | '.join(cells)} | {flooded[1] / alone[1]:.2f}x |", flush=True)

    for kind in chosen("FLOODS", FLOODS):
        await race(during_flood(kind), flood(flooder, *FLOODS[kind]))


def main() -> None:
    print("| Cluster | A flood of | Alone: p50, p90 | In the flood | p90 against alone |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        (keys := Path(folder, "keys.toml")).write_text(_KEYS)
        for layout in chosen("LAYOUTS", LAYOUTS):
            with serving(f"--api-key-file={keys}", *LAYOUTS[layout], *given_flags()) as (url, _):
                asyncio.run(measure(layout, url))


if __name__ == "__main__":
    main()
