"""How long a step takes: a cost for each kind of work in it. Nodes, the master and the planner reckon alike."""

from typing import Annotated, NamedTuple, TypeAlias

from pydantic import Field

Seconds: TypeAlias = Annotated[float, Field(ge=0, le=1e12)]  # so that no report can spoil a master's sums

_LEAST_CHUNK_SHARE = 8  # so that prompts get on even beside streams that are too slow already


class StepWork(NamedTuple):
    steps: int = 0
    prompt_tokens: int = 0
    prompt_pairs: int = 0  # of a prompt token and an earlier position, to which it attends
    streams: int = 0
    stream_positions: int = 0  # the lengths of the streams' logs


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


class ChunkBudget(NamedTuple):
    """How a node reads prompts beside the streams that it has now."""

    speed: StepCosts
    max_chunk_tokens: int
    decode_s: float = 0.0  # their part of each step
    step_limit_s: float = 0.0  # the longest step that they can bear

    def fitting_tokens(self, position: int) -> float:
        """How many prompt tokens, from that position on, a step has time for."""
        if not self.decode_s:
            return self.max_chunk_tokens
        return (self.step_limit_s - self.speed.step_s - self.decode_s) / self.speed.tokens_s(position, position + 1)

    def chunk_tokens(self, position: int) -> int:
        least = max(1, self.max_chunk_tokens // _LEAST_CHUNK_SHARE)
        return max(least, int(min(self.max_chunk_tokens, self.fitting_tokens(position))))

    def prefill_s(self, start: int, stop: int) -> float:
        """Until those positions are computed, if no other prompt is in the way."""
        steps = -((start - stop) // self.chunk_tokens((start + stop) // 2))
        return steps * (self.speed.step_s + self.decode_s) + self.speed.tokens_s(start, stop)
