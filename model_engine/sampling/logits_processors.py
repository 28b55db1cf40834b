"""What a request does to the logits before each draw.

Each rule is a function of the token log, so a node that takes over a log half-way steers it exactly as
the first node would have. Only the grammar keeps anything between draws, and it catches up by itself.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from baton_common.grammars import allowed_tokens
from baton_common.protocol.messages import Generate

Logits: TypeAlias = NDArray[np.float32]
LogitsProcessor: TypeAlias = Callable[[Logits, list[int]], None]  # changes the logits in place, given the answer so far

_LARGEST_LOGIT = 1e30  # what an extreme penalty may make of one; the sampler can still subtract and divide these
# For each byte of a mask, the most that each of its eight tokens' logits may be.
_CEILINGS = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, np.inf, -np.inf).astype(np.float32)


def logits_processors(command: Generate, matcher: LLMatcher | None) -> list[list[LogitsProcessor]]:
    """For each of the order's choices, in the order in which they apply. `matcher` is at the grammar's start."""
    sampling = command.sampling
    first: list[LogitsProcessor] = []
    if sampling.logit_bias:
        first.append(LogitBias(sampling.logit_bias))
    if sampling.repetition_penalty != 1:
        first.append(RepetitionPenalty(sampling.repetition_penalty, command.prompt))
    if sampling.presence_penalty or sampling.frequency_penalty:
        first.append(PresenceAndFrequencyPenalties(sampling.presence_penalty, sampling.frequency_penalty))
    last: list[LogitsProcessor] = [MinTokens(sampling.min_tokens, command.stop_ids)] if sampling.min_tokens else []
    if matcher is None:
        return [first + last for _ in command.choices]
    return [[*first, GrammarMask(matcher.deep_copy(), list(choice.token_ids)), *last] for choice in command.choices]


class LogitBias:
    def __init__(self, biases: tuple[tuple[int, float], ...]) -> None:
        self._token_ids = np.array([token_id for token_id, _ in biases])
        self._amounts = np.array([amount for _, amount in biases], np.float32)

    def __call__(self, logits: Logits, answer: list[int]) -> None:
        logits[self._token_ids] += self._amounts


class RepetitionPenalty:
    """Scales the logit of each token in the prompt or the answer (Keskar and others, 2019)."""

    def __init__(self, penalty: float, prompt: tuple[int, ...]) -> None:
        self._penalty = penalty
        self._prompt_ids = np.unique(prompt)

    def __call__(self, logits: Logits, answer: list[int]) -> None:
        token_ids = np.concatenate([self._prompt_ids, np.array(answer, np.int64)])
        seen = logits[token_ids].astype(np.float64)
        with np.errstate(over="ignore"):
            scaled = np.where(seen > 0, seen / self._penalty, seen * self._penalty)
        logits[token_ids] = np.where(np.isfinite(seen), scaled.clip(-_LARGEST_LOGIT, _LARGEST_LOGIT), seen)


class PresenceAndFrequencyPenalties:
    """OpenAI's two, which count the answer's tokens and not the prompt's."""

    def __init__(self, presence: float, frequency: float) -> None:
        self._presence = presence
        self._frequency = frequency

    def __call__(self, logits: Logits, answer: list[int]) -> None:
        token_ids, counts = np.unique(np.array(answer, np.int64), return_counts=True)
        logits[token_ids] -= self._presence + self._frequency * counts


class GrammarMask:
    """Rules out every token that cannot go on to a match. After a whole match that is all but EOS."""

    def __init__(self, matcher: LLMatcher, answer: list[int]) -> None:
        self._matcher = matcher
        self._consumed = 0
        self._catch_up(answer)

    def __call__(self, logits: Logits, answer: list[int]) -> None:
        self._catch_up(answer)
        mask = np.frombuffer(allowed_tokens(self._matcher), np.uint8)
        np.minimum(logits, _CEILINGS.take(mask, axis=0).ravel()[: len(logits)], out=logits)

    def _catch_up(self, answer: list[int]) -> None:
        for token_id in answer[self._consumed :]:
            if not self._matcher.is_stopped():  # with `ignore_eos`, one EOS follows another
                self._matcher.consume_token(token_id)
        self._consumed = len(answer)


class MinTokens:
    """Rules out the stop ids, unless a grammar has left nothing else."""

    def __init__(self, count: int, stop_ids: frozenset[int]) -> None:
        self._count = count
        self._stop_ids = np.array(sorted(stop_ids), np.int64)

    def __call__(self, logits: Logits, answer: list[int]) -> None:
        if len(answer) < self._count:
            before = logits[self._stop_ids]
            logits[self._stop_ids] = -np.inf
            if logits.max() == -np.inf:
                logits[self._stop_ids] = before
