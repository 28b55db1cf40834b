"""What the scheduler asks of a step, and what the runner answers."""

from dataclasses import dataclass
from typing import TypeAlias

from baton_common.protocol.messages import AttemptFailed, PromptLogprobs, Token
from baton_common.scheduling.step_costs import StepWork
from model_engine.cache.block_manager import BlockTable
from model_engine.scheduling.sequence import Sequence

StepResult: TypeAlias = Token | PromptLogprobs | AttemptFailed


@dataclass(frozen=True, slots=True)
class ScheduledChunk:
    """The positions of one sequence that one step computes."""

    sequence: Sequence
    table: BlockTable
    start: int
    stop: int
    draft: tuple[int, ...] = ()  # guesses at the tokens from `stop` on, which the step computes too

    def __post_init__(self) -> None:
        assert not self.draft or self.stop == len(self.sequence.token_ids), "a guess would take a known token's place"

    @classmethod
    def next_of(cls, sequence: Sequence, tokens: int) -> "ScheduledChunk":
        assert sequence.table is not None
        return cls(sequence, sequence.table, sequence.planned, sequence.planned + tokens)

    @property
    def token_ids(self) -> list[int]:
        return [*self.sequence.token_ids[self.start : self.stop], *self.draft]

    @property
    def end(self) -> int:
        return self.stop + len(self.draft)

    @property
    def is_stream(self) -> bool:
        """Until the step is committed. A chunk of a prompt may be one token long too."""
        return self.start + 1 == self.stop == len(self.sequence.token_ids)

    @property
    def reached(self) -> int:
        """How far the state is right, once the step's tokens are in the log."""
        return min(self.end, max(self.stop, len(self.sequence.token_ids) - 1))

    @property
    def drawers(self) -> list[Sequence]:
        """Those whose next token is drawn from the row before `stop`."""
        group = (self.sequence, *self.sequence.followers)
        return [member for member in group if len(member.token_ids) == self.stop < member.max_length]

    @property
    def scored(self) -> range:
        """The prompt's positions that this step scores. Each is scored by the row before it."""
        return range(self.sequence.pending_logprobs.start, min(self.sequence.pending_logprobs.stop, self.stop + 1))


def work_of(plan: list[ScheduledChunk]) -> StepWork:
    tokens = pairs = streams = positions = 0
    for chunk in plan:
        if (count := chunk.stop - chunk.start) == 1:  # even a prompt's token costs what a stream's does, when alone
            rows = chunk.end - chunk.start  # a guess costs as much as another stream
            streams, positions = streams + rows, positions + rows * chunk.start
        else:
            tokens, pairs = tokens + count, pairs + count * (chunk.start + chunk.stop) // 2
    return StepWork(1, tokens, pairs, streams, positions)
