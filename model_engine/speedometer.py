"""Learns a node's `Speed` from its own steps.

It is a least-squares fit of the relative error, in which old steps fade. Each cost is also tied loosely to its first
guess, since a node that only reads prompts learns nothing about streams.
"""

from common.speed import Speed, Work

_HALF_LIFE_S = 60.0  # of time spent computing
_GUESS_WEIGHT = 0.02  # against 1 for a step
_MAX_SURPRISE = 4.0  # a process that was stopped for a while has not become slower
_SWEEPS = 4
_ATTENTION_POSITIONS = 4000  # at about this length, attention costs a token as much as all the rest


class Speedometer:
    def __init__(self, guess: Speed = Speed()) -> None:  # noqa: B008
        self.speed = self._guess = guess
        # The normal equations, for the costs as multiples of their guesses.
        self._multiples = [1.0] * len(guess)
        self._products = [[0.0] * len(guess) for _ in guess]
        self._sums = [0.0] * len(guess)

    @classmethod
    def from_trials(cls, one_token_s: float, tokens: int, tokens_s: float) -> "Speedometer":
        token_s = max((tokens_s - one_token_s) / max(1, tokens - 1), one_token_s / 100)
        pair_s = token_s / _ATTENTION_POSITIONS
        return cls(Speed(max(one_token_s - token_s, one_token_s / 10), token_s, pair_s, token_s, 2 * pair_s))

    def record(self, work: Work, duration_s: float) -> None:
        expected_s = self.speed.seconds(work)
        duration_s = min(max(duration_s, expected_s / _MAX_SURPRISE), expected_s * _MAX_SURPRISE)
        shares = [cost * amount / expected_s for cost, amount in zip(self._guess, work, strict=True)]
        kept = 0.5 ** (duration_s / _HALF_LIFE_S)
        for index, (row, share) in enumerate(zip(self._products, shares, strict=True)):
            row[:] = [kept * old + share * other for old, other in zip(row, shares, strict=True)]
            self._sums[index] = kept * self._sums[index] + share * duration_s / expected_s
        for _ in range(_SWEEPS):
            self._improve()
        self.speed = Speed(*(cost * multiple for cost, multiple in zip(self._guess, self._multiples, strict=True)))

    def _improve(self) -> None:
        """One cost at a time, which keeps each above zero."""
        for index, row in enumerate(self._products):
            explained = sum(product * multiple for product, multiple in zip(row, self._multiples, strict=True))
            error = self._sums[index] - explained + _GUESS_WEIGHT * (1 - self._multiples[index])
            self._multiples[index] = max(0.01, self._multiples[index] + error / (row[index] + _GUESS_WEIGHT))
