"""Learns a node's `StepCosts` from the times of its own steps.

It is a least-squares fit of the relative error, in which old steps fade. Each cost is also tied loosely to its prior
from the warm-up, since a node that only prefills learns nothing about decoding.

A step that is far off the estimate counts only if the last step of its kind was too. A lone outlier was paused, or had
to load or compile something, and as a node's first step it would outweigh many that follow.

It also measures the *spread* of the steps that prefill, which are those whose length the scheduler chooses.
"""

from collections import deque

from baton_common.scheduling.slo import PRIOR_SPREAD, tail_gap_s
from baton_common.scheduling.step_costs import StepCosts, StepWork

_HALF_LIFE_S = 60.0  # of time spent computing
_PRIOR_WEIGHT = 0.02  # a measured step has the weight 1
_MAX_SURPRISE = 4.0
_LEAST_MULTIPLE = 1e-6  # of a cost's prior, which may come from a host that was stalled
_SWEEPS = 4
_SPREAD_STEPS, _MAX_SPREAD = 50, 2.0
_ATTENTION_POSITIONS = 4000  # at about this length, attention costs a token as much as all the rest


class StepTimeEstimator:
    def __init__(self, prior: StepCosts = StepCosts(), spread: float = PRIOR_SPREAD) -> None:  # noqa: B008
        self.costs = self._prior = prior
        self.spread = spread
        self._overruns = deque([spread] * _SPREAD_STEPS, _SPREAD_STEPS)  # each step's time, against its prediction
        # The normal equations, for the costs as multiples of their priors.
        self._multiples = [1.0] * len(prior)
        self._products = [[0.0] * len(prior) for _ in prior]
        self._sums = [0.0] * len(prior)
        self._was_surprised = {False: False, True: False}  # by whether the step had prompt tokens

    @classmethod
    def from_warm_up(cls, one_token_s: float, tokens: int, tokens_s: float) -> "StepTimeEstimator":
        token_s = max((tokens_s - one_token_s) / max(1, tokens - 1), one_token_s / 100)
        pair_s = token_s / _ATTENTION_POSITIONS
        return cls(StepCosts(max(one_token_s - token_s, one_token_s / 10), token_s, pair_s, token_s, 2 * pair_s))

    def record(self, work: StepWork, duration_s: float) -> None:
        expected_s = self.costs.seconds(work)
        bounded_s = min(max(duration_s, expected_s / _MAX_SURPRISE), expected_s * _MAX_SURPRISE)
        kind, is_surprise = work.prompt_tokens > 0, bounded_s != duration_s
        was_surprised, self._was_surprised[kind] = self._was_surprised[kind], is_surprise
        if was_surprised or not is_surprise:
            self._fit(work, bounded_s, expected_s)
            if work.prompt_tokens:
                self._overruns.append(min(duration_s / expected_s, _MAX_SPREAD))
                self.spread = max(1.0, tail_gap_s(self._overruns) or 0.0)

    def _fit(self, work: StepWork, duration_s: float, expected_s: float) -> None:
        shares = [cost * amount / expected_s for cost, amount in zip(self._prior, work, strict=True)]
        kept = 0.5 ** (duration_s / _HALF_LIFE_S)
        for index, (row, share) in enumerate(zip(self._products, shares, strict=True)):
            row[:] = [kept * old + share * other for old, other in zip(row, shares, strict=True)]
            self._sums[index] = kept * self._sums[index] + share * duration_s / expected_s
        for _ in range(_SWEEPS):
            self._improve()
        self.costs = StepCosts(*(cost * multiple for cost, multiple in zip(self._prior, self._multiples, strict=True)))

    def _improve(self) -> None:
        """Runs one sweep of coordinate descent, which can keep each cost above zero."""
        for index, row in enumerate(self._products):
            explained = sum(product * multiple for product, multiple in zip(row, self._multiples, strict=True))
            error = self._sums[index] - explained + _PRIOR_WEIGHT * (1 - self._multiples[index])
            multiple = self._multiples[index] + error / (row[index] + _PRIOR_WEIGHT)
            self._multiples[index] = max(_LEAST_MULTIPLE, multiple)
