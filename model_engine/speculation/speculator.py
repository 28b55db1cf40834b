"""Chooses the draft tokens that a step verifies: the likeliest, while each raises the expected tokens a second."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice, takewhile
from typing import NamedTuple, Protocol

from baton_common.scheduling.step_costs import StepCosts
from model_engine.scheduling.scheduled_chunk import ScheduledChunk, work_of
from model_engine.scheduling.scheduler import Scheduler
from model_engine.scheduling.sequence import Sequence

_MAX_DRAFT_TOKENS = 15  # for one sequence in one step
_HOST_SHARE = 0.15  # about what a GPU gains by running ahead, which a step with drafts cannot do
_GAIN_RATE = 0.25


class DraftToken(NamedTuple):
    token_id: int
    chance: float  # that it is accepted, together with all the draft tokens before it


@dataclass
class StepYield:
    """The tokens that a step is expected to give, and the time that it takes."""

    costs: StepCosts
    tokens: float
    step_s: float
    limit_s: float = math.inf

    def row_s(self, sequence: Sequence) -> float:
        """What it takes to verify one draft token."""
        return self.costs.decode_s(1, len(sequence.token_ids))

    def gains_from(self, tokens: float, time_s: float) -> bool:
        return tokens * self.step_s > self.tokens * time_s and self.step_s + time_s <= self.limit_s

    def add(self, tokens: float, time_s: float) -> None:
        self.tokens += tokens
        self.step_s += time_s


class Drafter(Protocol):
    def draft(self, rooms: Mapping[Sequence, int], step: StepYield) -> Mapping[Sequence, Iterable[DraftToken]]:
        """Proposes how sequences go on, and adds the time that this took to `step`.

        No more tokens are read than a sequence has room for, so the rest need not be made.
        """


class Speculator:
    def __init__(self, drafter: Drafter, scheduler: Scheduler) -> None:
        self.drafting_s = 0.0  # in the latest call of `extend`
        self._drafter = drafter
        self._scheduler = scheduler
        self._gain = 0.0  # a moving mean, of the speed-up that drafts have promised

    def extend(self, chunks: list[ScheduledChunk], costs: StepCosts) -> list[ScheduledChunk]:
        """Adds drafts to a batch of decodes, using only spare time and pages. Recurrent state cannot undo a draft."""
        scheduler, self.drafting_s = self._scheduler, 0.0
        if not all(chunk.is_decode for chunk in chunks) or scheduler.free_pages_reserved or scheduler.blocks.recurrent:
            return chunks
        step = StepYield(costs, len(chunks), plain_s := costs.seconds(work_of(chunks)))
        if not scheduler.chunk_budget.is_hopeless:
            step.limit_s = scheduler.chunk_budget.step_limit_s
        by_sequence = {chunk.sequence: chunk for chunk in chunks}
        rooms = {chunk.sequence: room for chunk in chunks if (room := self._max_tokens(chunk)) > 0}
        proposed = self._drafter.draft(rooms, step)
        self.drafting_s = step.step_s - plain_s
        drafts = defaultdict[Sequence, list[int]](list)
        for sequence, drafted in _paying(proposed, rooms, step):
            if self._make_room(chunk := by_sequence[sequence], chunk.stop + len(drafts[sequence]) + 1):
                drafts[sequence].append(drafted.token_id)
                step.add(drafted.chance, step.row_s(sequence))
        return [
            replace(chunk, draft=tuple(drafts[each])) if each in drafts else chunk
            for each, chunk in by_sequence.items()
        ]

    def is_promising(self, chunks: list[ScheduledChunk], costs: StepCosts) -> bool:
        """Whether those decodes should wait for their latest tokens to get drafts, as judged by the tokens before."""
        step = StepYield(costs, len(chunks), plain_s := costs.seconds(work_of(chunks)))
        rooms = {chunk.sequence: room for chunk in chunks if (room := self._max_tokens(chunk)) > 0}
        for sequence, drafted in _paying(self._drafter.draft(rooms, step), rooms, step):
            step.add(drafted.chance, step.row_s(sequence))
        self._gain += _GAIN_RATE * (step.tokens / len(chunks) * plain_s / step.step_s - 1 - self._gain)
        return self._gain > _HOST_SHARE

    def _make_room(self, chunk: ScheduledChunk, tokens: int) -> bool:
        return chunk.table.has_room(tokens) or (self._scheduler.room_pages > 0 and chunk.table.grow(tokens))

    def _max_tokens(self, chunk: ScheduledChunk) -> int:
        """A draft ends with LongRoPE's short context, since the tokens after that need other KV."""
        sequence, short_context = chunk.sequence, self._scheduler.short_context
        if sequence.siblings or sequence.pending_logprobs:
            return 0
        end = short_context if short_context and not sequence.inputs.rope_offset else sequence.max_length
        return min(_MAX_DRAFT_TOKENS, min(end, sequence.max_length - 1) - chunk.stop)


def _paying(
    proposed: Mapping[Sequence, Iterable[DraftToken]], rooms: Mapping[Sequence, int], step: StepYield
) -> Iterator[tuple[Sequence, DraftToken]]:
    """Yields the likeliest, while the step gains from them. The sort is stable, so a draft's tokens stay in order."""
    tokens = [(each, token) for each, draft in proposed.items() for token in islice(draft, rooms[each])]
    likeliest = sorted(tokens, key=lambda entry: -entry[1].chance)
    return takewhile(lambda entry: step.gains_from(entry[1].chance, step.row_s(entry[0])), likeliest)
