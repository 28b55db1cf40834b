"""The simulated requests: their prompts, and what each of them saw."""

import random
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count, cycle
from operator import mul
from statistics import NormalDist
from typing import Any

from baton.bench.summary import percentiles
from baton.bench.workload import BenchRequest
from baton_common.protocol.sampling_params import SamplingParams
from baton_common.scheduling.slo import SloLimits, tail_gap_s
from pd_master.scheduling.token_log import TokenLog

_SAMPLING = SamplingParams()
_JITTER_DRAWS = 4099


@dataclass(slots=True)
class SimulatedClient:
    asked_at: float
    first_at: float | None = None
    last_at: float = 0.0
    gaps_s: list[float] = field(default_factory=list)

    def take(self, at: float, tokens: int = 1, step_s: float = 0.0) -> None:
        """Receives that many tokens, one step apart, of which the last comes at that time."""
        if self.first_at is None:
            self.first_at = at
        else:
            self.gaps_s += [at - (tokens - 1) * step_s - self.last_at] + [step_s] * (tokens - 1)
        self.last_at = at


class SimulatedPrompts:
    """Makes prompts with a trace's shared prefixes: each block is one token id repeated, and so is the rest."""

    def __init__(self) -> None:
        self._unused_ids = count(1)
        self._block_ids: dict[int, int] = {}

    def log_for(self, request: BenchRequest) -> TokenLog:
        prompt: list[int] = []
        for block in request.blocks[: -(-request.prompt_tokens // max(1, request.block_tokens))]:
            prompt += [self._block_ids.setdefault(block, next(self._unused_ids))] * request.block_tokens
        prompt += [next(self._unused_ids)] * (request.prompt_tokens - len(prompt))
        max_length = request.prompt_tokens + request.output_tokens
        return TokenLog(tuple(prompt[: request.prompt_tokens]), max_length, _SAMPLING)


def step_jitter(spread: float) -> Iterator[float]:
    """Log-normal factors with the mean 1, whose worst tenth have `spread` as their mean."""
    sigma, rng = NormalDist().inv_cdf(spread / 10) - NormalDist().inv_cdf(0.1), random.Random(0)
    return cycle([rng.lognormvariate(-(sigma**2) / 2, sigma) for _ in range(_JITTER_DRAWS)])


class SimulatedLatencyTally:
    """Simulated steps take their predicted time, so the spread of real ones is put into the gaps here."""

    def __init__(self, limits: SloLimits, spread: float) -> None:
        self.missed = 0
        self._limits = limits
        self._jitter = step_jitter(spread)
        self._samples = {name: array("d") for name in ("ttft_s", "itl_s", "tail_gap_s", "latency_s")}
        self._prompt_tokens = self._cached_tokens = 0
        self._ended_at = 0.0

    def add(self, client: SimulatedClient, prompt_tokens: int, cached_tokens: int) -> None:
        assert client.first_at is not None
        gaps_s = list(map(mul, client.gaps_s, self._jitter))
        ttft_s, tail_s = client.first_at - client.asked_at, tail_gap_s(gaps_s)
        tails_s = [] if tail_s is None else [tail_s]
        self._samples["ttft_s"].append(ttft_s)
        self._samples["itl_s"].fromlist(gaps_s)
        self._samples["tail_gap_s"].fromlist(tails_s)
        self._samples["latency_s"].append(client.last_at - client.asked_at)
        self.missed += not self._limits.met_by(ttft_s, tails_s)
        self._prompt_tokens += prompt_tokens
        self._cached_tokens += cached_tokens
        self._ended_at = client.last_at

    def figures(self, requests: int) -> dict[str, Any]:
        """Returns the results, under the names that `baton bench` gives them."""
        good = len(self._samples["ttft_s"]) - self.missed
        return {
            "requests": requests,
            "failed": requests - len(self._samples["ttft_s"]),
            "good_share": good / requests,
            "goodput": good / self._ended_at if good else 0.0,
            **{name: percentiles(values) for name, values in self._samples.items()},
            "cached_share": self._cached_tokens / max(1, self._prompt_tokens),
        }
