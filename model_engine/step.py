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

    @classmethod
    def next_of(cls, sequence: Sequence, tokens: int) -> "Span":
        assert sequence.table is not None
        return cls(sequence, sequence.table, sequence.computed, sequence.computed + tokens)

    @property
    def drawers(self) -> list[Sequence]:
        """Those whose next token is drawn from the span's last row."""
        group = (self.sequence, *self.sequence.followers)
        return [member for member in group if len(member.token_ids) == self.stop < member.max_length]

    @property
    def scored(self) -> range:
        """The prompt's positions that this step scores. Each is scored by the row before it."""
        return range(self.sequence.unscored.start, min(self.sequence.unscored.stop, self.stop + 1))


def work_of(plan: list[Span]) -> Work:
    tokens = pairs = streams = positions = 0
    for span in plan:
        if (count := span.stop - span.start) == 1:
            streams, positions = streams + 1, positions + span.start
        else:
            tokens, pairs = tokens + count, pairs + count * (span.start + span.stop) // 2
    return Work(1, tokens, pairs, streams, positions)
