"""Chooses the draft tokens that a step verifies: the likeliest, while each raises the expected tokens a second.

A wrong draft costs a recurrent model more. Its state is backed up before the step and then rolled back, so the next
step reruns the tokens that this one has accepted, beside a new draft. That is priced in. Its drafts also stop at a
page's end, where a snapshot of the state may be due.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple, Protocol

from baton_common.scheduling.step_costs import StepCosts
from model_engine.scheduling.scheduled_chunk import ScheduledChunk, work_of
from model_engine.scheduling.scheduler import Scheduler
from model_engine.scheduling.sequence import Sequence

_MAX_DRAFT_TOKENS = 15  # for one sequence in one step
_HOST_SHARE = 0.15  # about what a GPU gains by running ahead, which a step with drafts cannot do
_GAIN_RATE = 0.25
_SLOT_COPY_ROWS = 1  # to copy a recurrent state takes about as long as to compute a row


class DraftToken(NamedTuple):
    token_id: int
    chance: float  # that it is accepted, together with all the draft tokens before it


class _Candidate(NamedTuple):
    chunk: ScheduledChunk
    token: DraftToken
    time_s: float  # that it is expected to cost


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
        self.total_drafting_s = 0.0
        self._drafter = drafter
        self._scheduler = scheduler
        self._gain = 0.0  # a moving mean, of the speed-up that drafts have promised

    def extend(self, chunks: list[ScheduledChunk], costs: StepCosts) -> list[ScheduledChunk]:
        """Adds drafts to a batch of decodes, using only spare time and memory."""
        budget, self.drafting_s = self._scheduler.chunk_budget, 0.0
        if not all(chunk.is_decode for chunk in chunks) or self._scheduler.free_pages_reserved:
            return chunks
        plain_s = costs.seconds(work_of(chunks))
        step = StepYield(costs, len(chunks), plain_s, math.inf if budget.is_hopeless else budget.step_limit_s)
        candidates, drafts = self._candidates(chunks, step), defaultdict[Sequence, list[int]](list)
        self.drafting_s, closed = step.step_s - plain_s, set[Sequence]()
        self.total_drafting_s += self.drafting_s
        for chunk, token, time_s in candidates:
            if (sequence := chunk.sequence) in closed:
                continue
            if step.gains_from(token.chance, time_s) and self._make_room(chunk, len(drafts[sequence]) + 1):
                drafts[sequence].append(token.token_id)
                step.add(token.chance, time_s)
            else:
                closed.add(sequence)
        return [replace(each, draft=tuple(ids)) if (ids := drafts.get(each.sequence)) else each for each in chunks]

    def is_promising(self, chunks: list[ScheduledChunk], costs: StepCosts) -> bool:
        """Whether those decodes should wait for their latest tokens to get drafts, as judged by the tokens before."""
        step = StepYield(costs, len(chunks), plain_s := costs.seconds(work_of(chunks)))
        for _, token, time_s in self._candidates(chunks, step):
            if step.gains_from(token.chance, time_s):
                step.add(token.chance, time_s)
        self._gain += _GAIN_RATE * (step.tokens / len(chunks) * plain_s / step.step_s - 1 - self._gain)
        return self._gain > _HOST_SHARE

    def _candidates(self, chunks: list[ScheduledChunk], step: StepYield) -> list[_Candidate]:
        """The likeliest come first. The sort is stable, so a draft's tokens stay in order."""
        rooms = {chunk.sequence: room for chunk in chunks if (room := self._max_tokens(chunk)) > 0}
        proposed, candidates = self._drafter.draft(rooms, step), list[_Candidate]()
        for chunk in [chunk for chunk in chunks if chunk.sequence in proposed]:
            candidates += self._priced(chunk, islice(proposed[chunk.sequence], rooms[chunk.sequence]), step)
        return sorted(candidates, key=lambda candidate: -candidate.token.chance)

    def _priced(self, chunk: ScheduledChunk, draft: Iterable[DraftToken], step: StepYield) -> Iterator[_Candidate]:
        row_s, is_recurrent = step.row_s(chunk.sequence), self._scheduler.blocks.recurrent
        chance_before, backup_rows = 1.0, _SLOT_COPY_ROWS
        for rows, token in enumerate(draft, chunk.stop - chunk.start):
            rollback_rows = (chance_before - token.chance) * (_SLOT_COPY_ROWS + rows)
            yield _Candidate(chunk, token, (1 + is_recurrent * (backup_rows + rollback_rows)) * row_s)
            chance_before, backup_rows = token.chance, 0

    def _make_room(self, chunk: ScheduledChunk, drafted: int) -> bool:
        scheduler, table, tokens = self._scheduler, chunk.table, chunk.stop + drafted
        if scheduler.blocks.recurrent:  # so the draft is within a page that the table has
            return drafted > 1 or (scheduler.spare_slots > 0 and table.back_up())
        return table.has_room(tokens) or (scheduler.room_pages > 0 and table.grow(tokens))

    def _max_tokens(self, chunk: ScheduledChunk) -> int:
        """A draft ends with LongRoPE's short context, since the tokens after that need other KV."""
        sequence, short_context = chunk.sequence, self._scheduler.short_context
        if sequence.siblings or sequence.pending_logprobs:
            return 0
        end = short_context if short_context and not sequence.inputs.rope_offset else sequence.max_length
        if (blocks := self._scheduler.blocks).recurrent:
            if sequence.in_flight:  # so the later stages' states are not yet those to back up
                return 0
            end = min(end, blocks.pages_for(chunk.stop) * blocks.page_size)
        return min(_MAX_DRAFT_TOKENS, min(end, sequence.max_length - 1) - chunk.stop)
