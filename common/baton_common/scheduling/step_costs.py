"""How long a step takes: a cost for each kind of work in it. Nodes, the master and the planner share this model."""

from typing import Annotated, NamedTuple, TypeAlias

from pydantic import Field

Seconds: TypeAlias = Annotated[float, Field(ge=0, le=1e12)]  # so that no report can spoil a master's sums

_MIN_CHUNK_DIVISOR = 8  # a chunk has a minimum size, so that prefill advances even if decode misses its SLO already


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

    def fitting_tokens(self, position: int) -> float:
        """How many prompt tokens, from that position on, a step has time for."""
        if not self.decode_s:
            return self.max_chunk_tokens
        return (self.step_limit_s - self.costs.step_s - self.decode_s) / self.costs.tokens_s(position, position + 1)

    @property
    def min_chunk_tokens(self) -> int:
        return max(1, self.max_chunk_tokens // _MIN_CHUNK_DIVISOR)

    def chunk_tokens(self, position: int) -> int:
        return max(self.min_chunk_tokens, int(min(self.max_chunk_tokens, self.fitting_tokens(position))))

    def prefill_s(self, start: int, stop: int) -> float:
        """The time to prefill those positions, if no other prompt is in the way."""
        steps = -((start - stop) // self.chunk_tokens((start + stop) // 2))
        return steps * (self.costs.step_s + self.decode_s) + self.costs.tokens_s(start, stop)
