"""One API key's TTFT while another floods the cluster: `make bench-flood`.

The flood keeps 128 requests open, twice what a node holds. The other key sends one request at a time. As a baseline it
also sends them with the flood's own key. `LAYOUTS` chooses among the clusters, and `ARGS` has flags for all of them.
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
from baton_common.system.host import usable_cores
from benchmarks.cluster import chosen, given_flags, serving

FLOOD_REQUESTS, SAMPLES, SAMPLES_WITH_SAME_KEY = 128, 30, 1
OWN, OUTPUT_TOKENS = BenchRequest(0, 512, 1), range(32, 97)
LAYOUTS = {"1+1": [], "unified": ["--unified=1"], "pinned": [f"--threads={usable_cores() // 2 or 1}"]}
_KEYS = 'version = 1\nkeys = {flood = {key = "flood"}, other = {key = "other"}}'
_FLOOD_PROMPT_TOKENS, _SETTLING_S, _PAUSE_S = 256, 15.0, 1.0


async def ttfts_s(target: BenchTarget, samples: int) -> list[float]:
    """Each request asks for a second token, or it would need no decode node."""
    times_s = []
    for _ in range(samples):
        await asyncio.sleep(random.uniform(0, _PAUSE_S))
        timing = await target.send(BenchRequest(0, OWN.prompt_tokens, 2), target.form.prompt_for(OWN, ""))
        assert timing.error is None, timing.error
        times_s.append(timing.times_s[0])
    return times_s


async def flood(target: BenchTarget) -> None:
    async def keep_asking() -> None:
        while True:
            request = BenchRequest(0, _FLOOD_PROMPT_TOKENS, random.choice(OUTPUT_TOKENS))
            timing = await target.send(request, target.form.prompt_for(request, ""))
            assert timing.error is None, timing.error

    await asyncio.gather(*(keep_asking() for _ in range(FLOOD_REQUESTS)))


async def measure(layout: str, url: str) -> None:
    flooder, other = (BenchTarget(key, ApiClient(url, key), {}, 3600) for key in ("flood", "other"))
    for target in (flooder, other):
        await target.warm_up(None)
    alone = np.percentile(await ttfts_s(other, SAMPLES), (50, 90))

    async def during_flood() -> None:
        await asyncio.sleep(_SETTLING_S)
        flooded = np.percentile(await ttfts_s(other, SAMPLES), (50, 90))
        (same_key,) = await ttfts_s(flooder, SAMPLES_WITH_SAME_KEY)
        cells = [f"{p50:.2f} s, {p90:.2f} s" for p50, p90 in (alone, flooded)]
        print(f"| {layout} | {' | '.join(cells)} | {flooded[1] / alone[1]:.2f}x | {same_key:.0f} s |", flush=True)

    await race(during_flood(), flood(flooder))


def main() -> None:
    print(
        "| Cluster | Alone: p50, p90 | In the flood | p90 against alone | With the flood's key |\n|---|---|---|---|---|"
    )
    with tempfile.TemporaryDirectory() as folder:
        (keys := Path(folder, "keys.toml")).write_text(_KEYS)
        for layout in chosen("LAYOUTS", LAYOUTS):
            with serving(f"--api-key-file={keys}", *LAYOUTS[layout], *given_flags()) as (url, _):
                asyncio.run(measure(layout, url))


if __name__ == "__main__":
    main()
