"""What the scheduler asks of a step, and what the runner answers."""

from dataclasses import dataclass
from typing import TypeAlias

from common.messages import Failed, PromptScores, Token
from common.speed import Work
from model_engine.cache.block_table import BlockTable
from model_engine.sequence import Sequence

Result: TypeAlias = Token | PromptScores | Failed


@dataclass(frozen=True, slots=True)
class Span:
    """The positions of one sequence that one step computes."""

    sequence: Sequence
    table: BlockTable
    start: int
    stop: int
    draft: tuple[int, ...] = ()  # guesses at the tokens from `stop` on, which the step computes too

    def __post_init__(self) -> None:
        assert not self.draft or self.stop == len(self.sequence.token_ids), "a guess would take a known token's place"

    @classmethod
    def next_of(cls, sequence: Sequence, tokens: int) -> "Span":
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
        return range(self.sequence.unscored.start, min(self.sequence.unscored.stop, self.stop + 1))


def work_of(plan: list[Span]) -> Work:
    tokens = pairs = streams = positions = 0
    for span in plan:
        if (count := span.stop - span.start) == 1:  # even a prompt's token costs what a stream's does, when alone
            rows = span.end - span.start  # a guess costs as much as another stream
            streams, positions = streams + rows, positions + rows * span.start
        else:
            tokens, pairs = tokens + count, pairs + count * (span.start + span.stop) // 2
    return Work(1, tokens, pairs, streams, positions)
