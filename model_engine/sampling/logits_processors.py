"""Changes that a request makes to the logits before each token is sampled.

They are a function of the token log, so a node that takes over a stream half-way changes the logits exactly as the
first node would have. Only the grammar keeps state between tokens, and it catches up with the log by itself.

A processor does not touch the logits. It lists its changes as `LogitsEdits`, which a GPU applies where the logits are.
"""

from typing import NamedTuple, TypeAlias

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from baton_common.grammars import allowed_tokens
from baton_common.protocol.messages import GenerateCommand
from model_engine.cache.state import Indices

Logits: TypeAlias = NDArray[np.float32]

LARGEST_LOGIT = 1e30  # penalized logits are clipped to it, so that the sampler's arithmetic stays finite
# For each byte of a mask, the most that each of its eight tokens' logits may be.
_CEILINGS = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, np.inf, -np.inf).astype(np.float32)


class TokenAmounts(NamedTuple):
    token_ids: Indices  # each only once
    amounts: NDArray[np.float64]

    @classmethod
    def of(cls, amounts: dict[int, float]) -> "TokenAmounts":
        return cls(np.array([*amounts], np.int64), np.array([*amounts.values()], np.float64))


_NO_AMOUNTS = TokenAmounts.of({})


class LogitsEdits(NamedTuple):
    """The changes to one row of logits, in the order in which they apply."""

    biases: TokenAmounts = _NO_AMOUNTS  # are added
    divisors: TokenAmounts = _NO_AMOUNTS  # divide a positive logit, and multiply a negative one (Keskar et al., 2019)
    penalties: TokenAmounts = _NO_AMOUNTS  # are subtracted
    allowed: bytes = b""  # a bit for each token, if there is a grammar
    stop_ids: Indices = _NO_AMOUNTS.token_ids  # are masked, unless nothing else is left

    def apply(self, logits: Logits) -> None:
        logits[self.biases.token_ids] += self.biases.amounts
        token_ids, divisors = self.divisors
        with np.errstate(over="ignore"):
            seen = logits[token_ids]
            scaled = np.where(seen > 0, seen / divisors, seen * divisors)
        logits[token_ids] = np.where(np.isfinite(seen), scaled.clip(-LARGEST_LOGIT, LARGEST_LOGIT), seen)
        logits[self.penalties.token_ids] -= self.penalties.amounts
        if self.allowed:
            ceilings = _CEILINGS.take(np.frombuffer(self.allowed, np.uint8), axis=0)
            np.minimum(logits, ceilings.ravel()[: len(logits)], out=logits)
        if len(self.stop_ids):
            before = logits[self.stop_ids]
            logits[self.stop_ids] = -np.inf
            if logits.max() == -np.inf:
                logits[self.stop_ids] = before


class GrammarMask:
    """Says which tokens can lead to a match of the grammar. After a whole match, only EOS is left."""

    def __init__(self, matcher: LLMatcher, output_ids: list[int]) -> None:
        self._matcher = matcher
        self._consumed = 0
        self._catch_up(output_ids)

    def allowed_after(self, output_ids: list[int]) -> bytes:
        self._catch_up(output_ids)
        return allowed_tokens(self._matcher)

    def _catch_up(self, output_ids: list[int]) -> None:
        for token_id in output_ids[self._consumed :]:
            if not self._matcher.is_stopped():  # with `ignore_eos`, one EOS follows another
                self._matcher.consume_token(token_id)
        self._consumed = len(output_ids)


class LogitsProcessor:
    """One choice's bias, penalties, grammar and `min_tokens`."""

    def __init__(self, request: GenerateCommand, prompt_ids: Indices, grammar: GrammarMask | None) -> None:
        self.grammar = grammar
        self._sampling, self._prompt_ids = request.sampling, prompt_ids
        self._biases = TokenAmounts.of(dict(request.sampling.logit_bias))
        self._stop_ids = np.array(sorted(request.stop_ids), np.int64)

    def edits(self, output_ids: list[int]) -> LogitsEdits:
        """The repetition penalty counts the prompt's tokens too, and OpenAI's two penalties only the output's."""
        sampling, edits = self._sampling, LogitsEdits(self._biases)
        if sampling.repetition_penalty != 1:
            token_ids = np.union1d(self._prompt_ids, np.array(output_ids, np.int64))
            divisors = np.full(len(token_ids), sampling.repetition_penalty, np.float64)
            edits = edits._replace(divisors=TokenAmounts(token_ids, divisors))
        if sampling.presence_penalty or sampling.frequency_penalty:
            token_ids, counts = np.unique(np.array(output_ids, np.int64), return_counts=True)
            penalties = sampling.presence_penalty + sampling.frequency_penalty * counts.astype(np.float64)
            edits = edits._replace(penalties=TokenAmounts(token_ids, penalties))
        if self.grammar:
            edits = edits._replace(allowed=self.grammar.allowed_after(output_ids))
        return edits._replace(stop_ids=self._stop_ids) if len(output_ids) < sampling.min_tokens else edits


def logits_processors(request: GenerateCommand, matcher: LLMatcher | None) -> list[LogitsProcessor | None]:
    """Returns each choice's processor, or None if it needs none. `matcher` is at the grammar's start."""
    sampling = request.sampling
    is_penalized = sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty
    if not (matcher or is_penalized or sampling.logit_bias or sampling.min_tokens):
        return [None] * len(request.choices)
    prompt_ids = np.unique(np.array(request.prompt if sampling.repetition_penalty != 1 else (), np.int64))
    grammars = (GrammarMask(matcher.deep_copy(), list(each.token_ids)) if matcher else None for each in request.choices)
    return [LogitsProcessor(request, prompt_ids, grammar) for grammar in grammars]
