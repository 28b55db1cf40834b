"""How long a step takes: a cost for each kind of work in it. Nodes, the master and the planner share this model."""

from typing import Annotated, NamedTuple, TypeAlias

from pydantic import Field

Seconds: TypeAlias = Annotated[float, Field(ge=0, le=1e12)]  # so that no report can spoil a master's sums

_SMALL_CHUNK_DIVISOR = 8
_LEAST_CHUNK_TOKENS = 2
_MUCH_SLOWER = 1.15
# The ITL SLO is out of reach once an empty step, or one with the streams, takes these multiples of the step limit.
_HOPELESS_STEP, _HOPELESS_DECODE = 0.7, 1.3


class StepWork(NamedTuple):
    steps: int = 0
    prompt_tokens: int = 0
    prompt_pairs: int = 0  # pairs of a prompt token and an earlier position to which it attends
    streams: int = 0  # sequences that decode
    stream_positions: int = 0  # the sum of their context lengths


class StepCosts(NamedTuple):
    """Seconds for each unit of `StepWork`, in its order."""

    step_s: Seconds = 0.01
    prompt_token_s: Annotated[Seconds, Field(gt=0)] = 0.001
    prompt_pair_s: Seconds = 0.0
    stream_s: Seconds = 0.001
    stream_position_s: Seconds = 0.0

    def seconds(self, work: StepWork) -> float:
        return sum(cost * amount for cost, amount in zip(self, work, strict=True))

    def decode_s(self, streams: int, positions: int) -> float:
        return streams * self.stream_s + positions * self.stream_position_s

    def tokens_s(self, start: int, stop: int) -> float:
        return (stop - start) * (self.prompt_token_s + self.prompt_pair_s * (start + stop) / 2)


class PrefillBudget(NamedTuple):
    """Chunked prefill: how many prompt tokens fit into a step beside the streams that a node is decoding."""

    costs: StepCosts
    max_chunk_tokens: int
    decode_s: float = 0.0  # the part of each step that decoding takes
    step_limit_s: float = 0.0  # the longest step that meets the streams' ITL SLOs

    def fitting_tokens(self, position: int, spent_s: float = 0.0) -> float:
        """How many prompt tokens, from that position on, fit a step whose streams have waited `spent_s` for it."""
        if not self.decode_s:
            return self.max_chunk_tokens
        slack_s = self.step_limit_s - spent_s - self.costs.step_s - self.decode_s
        return slack_s / self.costs.tokens_s(position, position + 1)

    @property
    def small_chunk_tokens(self) -> int:
        return max(1, self.max_chunk_tokens // _SMALL_CHUNK_DIVISOR)

    @property
    def is_hopeless(self) -> bool:
        """Whether keeping to the step limit would leave next to nothing done, or is impossible."""
        step_s, limit_s = self.costs.step_s, self.step_limit_s
        return step_s > _HOPELESS_STEP * limit_s or step_s + self.decode_s > _HOPELESS_DECODE * limit_s

    def chunk_tokens(self, position: int, spent_s: float = 0.0) -> int:
        """Prefill always advances, but barely while the streams need the whole step."""
        least = max(_LEAST_CHUNK_TOKENS, self.small_chunk_tokens * self.is_hopeless)
        return min(self.max_chunk_tokens, max(least, int(self.fitting_tokens(position, spent_s))))

    def is_slowed_by_streams(self, position: int) -> bool:
        """Whether even one stream would make prefill much slower, by limiting its steps."""

        def token_s(budget: PrefillBudget) -> float:
            tokens = budget.chunk_tokens(position)
            return (self.costs.step_s + self.costs.tokens_s(position, position + tokens)) / tokens

        return token_s(self._replace(decode_s=self.costs.stream_s)) > _MUCH_SLOWER * token_s(
            self._replace(decode_s=0.0)
        )

    def prefill_s(self, start: int, stop: int) -> float:
        """The time to prefill those positions, if no other prompt is in the way."""
        steps = -((start - stop) // self.chunk_tokens((start + stop) // 2))
        return steps * (self.costs.step_s + self.decode_s) + self.costs.tokens_s(start, stop)
