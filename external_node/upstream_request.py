"""One request to an external engine, and its replies. `choice_generator` explains when a choice takes several."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

from baton_common.protocol.messages import Logprobs
from baton_common.protocol.sampling_params import SamplingParams
from external_node.engine_client import ExternalEngineRefusal

_FORCING_BIAS = 1000.0  # far more than any two logits differ by, even with a request's own biases
_MIN_LOGPROB = -9999.0


@dataclass(frozen=True)
class ExternalRequest:
    prompt: tuple[int, ...]
    output_ids: tuple[int, ...]  # the output so far, which the engine gets as part of the prompt
    max_tokens: int
    sampling: SamplingParams  # with a seed of its own, below 2**31
    stop_ids: frozenset[int]
    cache_salt: str
    slot: int
    allowed_ids: Sequence[int] = ()  # these two mask a request for a single token
    banned_ids: Sequence[int] = ()

    @property
    def token_ids(self) -> tuple[int, ...]:
        return self.prompt + self.output_ids

    @property
    def is_greedy(self) -> bool:
        return self.sampling.greedy or self.sampling.top_p == 0

    @property
    def forcing_bias(self) -> float:
        """A logit bias so large that only the tokens that have it can be sampled."""
        return _FORCING_BIAS * max(1.0, self.sampling.temperature)

    def sampling_fields(self) -> dict[str, Any]:
        """All engines use these names. Every field is sent, since the model's own default would apply otherwise."""
        sampling = self.sampling
        if self.is_greedy:
            return {"temperature": 0, "top_k": 1, "top_p": 1, "min_p": 0}
        top_k = sampling.top_k or -1
        return {"temperature": sampling.temperature, "top_k": top_k, "top_p": sampling.top_p, "min_p": sampling.min_p}

    def penalty_fields(self) -> dict[str, float]:
        sampling = self.sampling
        return {"presence_penalty": sampling.presence_penalty, "frequency_penalty": sampling.frequency_penalty}

    def penalty_biases(self) -> dict[int, float]:
        """The penalties of `output_ids` as logit biases, largest first, for engines that penalize no prompt token."""
        presence, frequency = self.sampling.presence_penalty, self.sampling.frequency_penalty
        counts = Counter(self.output_ids if presence or frequency else ())
        return {token_id: -presence - frequency * count for token_id, count in counts.most_common()}

    def with_options(self, fields: dict[str, Any]) -> dict[str, Any]:
        options = json.loads(self.sampling.backend_options or "{}")
        if taken := sorted(options.keys() & fields.keys()):
            raise ExternalEngineRefusal(f"Baton sets {taken[0]} itself, so backend_options cannot set it")
        return {**options, **fields}


class ExternalToken(NamedTuple):
    token_id: int
    logprobs: Logprobs | None = None


class ExternalPrefillStart(NamedTuple):
    """The engine has started on the request, and found `cached_tokens` of its tokens in the prefix cache."""

    cached_tokens: int


def sum_biases(*biases: Iterable[tuple[int, float]]) -> dict[int, float]:
    total: dict[int, float] = {}
    for token_id, amount in chain(*biases):
        total[token_id] = total.get(token_id, 0.0) + amount
    return total


def to_logprobs(logprob: float | None, top: Iterable[tuple[int, float | None]], count: int) -> Logprobs:
    """JSON has no minus infinity, so engines write null for it."""

    def finite(value: float | None) -> float:
        return _MIN_LOGPROB if value is None else max(_MIN_LOGPROB, value)

    ranked = sorted(((token_id, finite(value)) for token_id, value in top), key=lambda entry: -entry[1])
    return Logprobs(finite(logprob), tuple(ranked[:count]))
