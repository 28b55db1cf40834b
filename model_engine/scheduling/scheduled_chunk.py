"""The scheduler's output, and the model runner's."""

from dataclasses import dataclass
from typing import TypeAlias

from baton_common.protocol.messages import AttemptFailed, PromptLogprobs, SampledToken
from baton_common.scheduling.step_costs import StepWork
from model_engine.backends.batch import SequenceInputs
from model_engine.cache.block_manager import BlockTable
from model_engine.scheduling.sequence import Sequence

StepResult: TypeAlias = SampledToken | PromptLogprobs | AttemptFailed


@dataclass(frozen=True, slots=True)
class ScheduledChunk:
    """The positions of one sequence that one step computes."""

    sequence: Sequence
    table: BlockTable
    start: int
    stop: int
    draft: tuple[int, ...] = ()  # draft tokens from `stop` on, which the step computes too
    is_rerun: bool = False  # of the tokens that a rollback has undone, and then the newest

    def __post_init__(self) -> None:
        assert not self.draft or self.stop == len(self.sequence.token_ids), "a draft token would replace a known one"

    @classmethod
    def next_of(cls, sequence: Sequence, tokens: int) -> "ScheduledChunk":
        assert sequence.table is not None
        return cls(
            sequence, sequence.table, sequence.scheduled, sequence.scheduled + tokens, (), sequence.is_rolled_back
        )

    @property
    def token_ids(self) -> list[int]:
        """A step that runs ahead does not know its token yet, and has a zero in its place."""
        return [*self.sequence.token_ids[self.start : self.stop], *self.draft] or [0]

    @property
    def inputs(self) -> SequenceInputs:
        return self.sequence.inputs

    @property
    def draft_stop(self) -> int:
        return self.stop + len(self.draft)

    @property
    def is_decode(self) -> bool:
        """Whether it is a sequence's newest token alone, or a rerun. This holds only until the step is committed."""
        return self.is_rerun or self.start + 1 == self.stop == len(self.sequence.token_ids)

    @property
    def valid_stop(self) -> int:
        """The position up to which the KV is valid once the step's tokens are in the log: rejected drafts are not."""
        return min(self.draft_stop, max(self.stop, len(self.sequence.token_ids) - 1))

    @property
    def sampling_sequences(self) -> list[Sequence]:
        """The sequences whose next token is sampled from the row before `stop`."""
        group = (self.sequence, *self.sequence.siblings)
        return [each for each in group if len(each.token_ids) <= self.stop < each.max_length]

    @property
    def logprob_positions(self) -> range:
        """The prompt positions whose logprobs this step gives. Each comes from the row before it."""
        return range(self.sequence.pending_logprobs.start, min(self.sequence.pending_logprobs.stop, self.stop + 1))


def work_of(chunks: list[ScheduledChunk]) -> StepWork:
    tokens = pairs = decodes = positions = 0
    for chunk in chunks:
        if (count := chunk.stop - chunk.start) == 1 or chunk.is_rerun:  # one prompt token costs what a decode does
            rows = chunk.draft_stop - chunk.start  # a draft token costs as much as another decode
            decodes, positions = decodes + rows, positions + rows * chunk.start
        else:
            tokens, pairs = tokens + count, pairs + count * (chunk.start + chunk.stop) // 2
    return StepWork(1, tokens, pairs, decodes, positions)
