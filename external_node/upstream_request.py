"""One request to an engine. An answer mostly takes one, and `writer` says when it takes more."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

from baton_common.protocol.messages import Logprobs
from baton_common.protocol.sampling_params import SamplingParams
from external_node.engine_client import RequestRefused

_LIFT = 1000.0  # far more than any two logits differ by, a request's biases included
_LEAST_LOGPROB = -9999.0


@dataclass(frozen=True)
class UpstreamRequest:
    prompt: tuple[int, ...]
    answer: tuple[int, ...]  # so far. To the engine it is part of the prompt.
    count: int  # the most tokens to add
    sampling: SamplingParams  # with a seed of its own, below 2**31
    stop_ids: frozenset[int]
    cache_salt: str
    seat: int
    # For a leg of one token:
    only: Sequence[int] = ()
    banned: Sequence[int] = ()

    @property
    def token_ids(self) -> tuple[int, ...]:
        return self.prompt + self.answer

    @property
    def is_greedy(self) -> bool:
        return self.sampling.greedy or self.sampling.top_p == 0

    @property
    def lift(self) -> float:
        """A bias that leaves the tokens without it no chance."""
        return _LIFT * max(1.0, self.sampling.temperature)

    def filters(self) -> dict[str, Any]:
        """Under the names that all engines use. Each is given, or the model's own default would apply."""
        sampling = self.sampling
        if self.is_greedy:
            return {"temperature": 0, "top_k": 1, "top_p": 1, "min_p": 0}
        top_k = sampling.top_k or -1
        return {"temperature": sampling.temperature, "top_k": top_k, "top_p": sampling.top_p, "min_p": sampling.min_p}

    def count_penalties(self) -> dict[str, float]:
        return {
            "presence_penalty": self.sampling.presence_penalty,
            "frequency_penalty": self.sampling.frequency_penalty,
        }

    def earned_penalties(self) -> dict[int, float]:
        """The answer's so far as biases, largest first, for an engine that counts only what it writes itself."""
        presence, frequency = self.sampling.presence_penalty, self.sampling.frequency_penalty
        counts = Counter(self.answer if presence or frequency else ())
        return {token_id: -presence - frequency * count for token_id, count in counts.most_common()}

    def with_options(self, fields: dict[str, Any]) -> dict[str, Any]:
        options = json.loads(self.sampling.backend_options or "{}")
        if taken := sorted(options.keys() & fields.keys()):
            raise RequestRefused(f"Baton sets {taken[0]} itself, so backend_options cannot")
        return {**options, **fields}


class UpstreamToken(NamedTuple):
    token_id: int
    logprobs: Logprobs | None = None


class UpstreamStarted(NamedTuple):
    """The engine has started on the leg, and had that many of its tokens in its cache."""

    cached_tokens: int


def summed(*biases: Iterable[tuple[int, float]]) -> dict[int, float]:
    total: dict[int, float] = {}
    for token_id, amount in chain(*biases):
        total[token_id] = total.get(token_id, 0.0) + amount
    return total


def score_of(logprob: float | None, top: Iterable[tuple[int, float | None]], count: int) -> Logprobs:
    """JSON has no minus infinity, so engines write null for it."""

    def finite(value: float | None) -> float:
        return _LEAST_LOGPROB if value is None else max(_LEAST_LOGPROB, value)

    ranked = sorted(((token_id, finite(value)) for token_id, value in top), key=lambda entry: -entry[1])
    return Logprobs(finite(logprob), tuple(ranked[:count]))
