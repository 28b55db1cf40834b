"""Changes that a request makes to the logits before each token is sampled.

Each processor is a function of the token log, so a node that takes over a stream half-way changes the logits exactly as
the first node would have. Only the grammar keeps state between tokens, and it catches up with the log by itself.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from baton_common.grammars import allowed_tokens
from baton_common.protocol.messages import GenerateCommand

Logits: TypeAlias = NDArray[np.float32]
LogitsProcessor: TypeAlias = Callable[[Logits, list[int]], None]  # changes the logits in place, given the output so far

_LARGEST_LOGIT = 1e30  # penalized logits are clipped to it, so that the sampler's arithmetic stays finite
# For each byte of a mask, the most that each of its eight tokens' logits may be.
_CEILINGS = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, np.inf, -np.inf).astype(np.float32)


def logits_processors(request: GenerateCommand, matcher: LLMatcher | None) -> list[list[LogitsProcessor]]:
    """Returns each choice's processors, in the order in which they apply. `matcher` is at the grammar's start."""
    sampling = request.sampling
    first: list[LogitsProcessor] = []
    if sampling.logit_bias:
        first.append(LogitBias(sampling.logit_bias))
    if sampling.repetition_penalty != 1:
        first.append(RepetitionPenalty(sampling.repetition_penalty, request.prompt))
    if sampling.presence_penalty or sampling.frequency_penalty:
        first.append(PresenceAndFrequencyPenalties(sampling.presence_penalty, sampling.frequency_penalty))
    last: list[LogitsProcessor] = [MinTokens(sampling.min_tokens, request.stop_ids)] if sampling.min_tokens else []
    if matcher is None:
        return [first + last for _ in request.choices]
    return [[*first, GrammarMask(matcher.deep_copy(), list(choice.token_ids)), *last] for choice in request.choices]


class LogitBias:
    def __init__(self, biases: tuple[tuple[int, float], ...]) -> None:
        self._token_ids = np.array([token_id for token_id, _ in biases])
        self._amounts = np.array([amount for _, amount in biases], np.float32)

    def __call__(self, logits: Logits, output_ids: list[int]) -> None:
        logits[self._token_ids] += self._amounts


class RepetitionPenalty:
    """Scales the logit of each token that is in the prompt or the output (Keskar and others, 2019)."""

    def __init__(self, penalty: float, prompt: tuple[int, ...]) -> None:
        self._penalty = penalty
        self._prompt_ids = np.unique(prompt)

    def __call__(self, logits: Logits, output_ids: list[int]) -> None:
        token_ids = np.concatenate([self._prompt_ids, np.array(output_ids, np.int64)])
        seen = logits[token_ids].astype(np.float64)
        with np.errstate(over="ignore"):
            scaled = np.where(seen > 0, seen / self._penalty, seen * self._penalty)
        logits[token_ids] = np.where(np.isfinite(seen), scaled.clip(-_LARGEST_LOGIT, _LARGEST_LOGIT), seen)


class PresenceAndFrequencyPenalties:
    """OpenAI's two penalties, which count the output's tokens and not the prompt's."""

    def __init__(self, presence: float, frequency: float) -> None:
        self._presence = presence
        self._frequency = frequency

    def __call__(self, logits: Logits, output_ids: list[int]) -> None:
        token_ids, counts = np.unique(np.array(output_ids, np.int64), return_counts=True)
        logits[token_ids] -= self._presence + self._frequency * counts


class GrammarMask:
    """Masks every token that cannot lead to a match of the grammar. After a whole match, only EOS is left."""

    def __init__(self, matcher: LLMatcher, output_ids: list[int]) -> None:
        self._matcher = matcher
        self._consumed = 0
        self._catch_up(output_ids)

    def __call__(self, logits: Logits, output_ids: list[int]) -> None:
        self._catch_up(output_ids)
        mask = np.frombuffer(allowed_tokens(self._matcher), np.uint8)
        np.minimum(logits, _CEILINGS.take(mask, axis=0).ravel()[: len(logits)], out=logits)

    def _catch_up(self, output_ids: list[int]) -> None:
        for token_id in output_ids[self._consumed :]:
            if not self._matcher.is_stopped():  # with `ignore_eos`, one EOS follows another
                self._matcher.consume_token(token_id)
        self._consumed = len(output_ids)


class MinTokens:
    """Masks the stop ids until the output is long enough, unless a grammar has left nothing else."""

    def __init__(self, count: int, stop_ids: frozenset[int]) -> None:
        self._count = count
        self._stop_ids = np.array(sorted(stop_ids), np.int64)

    def __call__(self, logits: Logits, output_ids: list[int]) -> None:
        if len(output_ids) < self._count:
            before = logits[self._stop_ids]
            logits[self._stop_ids] = -np.inf
            if logits.max() == -np.inf:
                logits[self._stop_ids] = before
