"""Chooses the draft tokens that a step verifies: the likeliest, while each raises the expected tokens a second."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from typing import NamedTuple, Protocol

from baton_common.scheduling.step_costs import StepCosts
from model_engine.scheduling.scheduled_chunk import ScheduledChunk, work_of
from model_engine.scheduling.scheduler import Scheduler
from model_engine.scheduling.sequence import Sequence

_MAX_DRAFT_TOKENS = 15  # for one sequence in one step


class DraftToken(NamedTuple):
    token_id: int
    chance: float  # that it is accepted, together with all the draft tokens before it


class Drafter(Protocol):
    def draft(self, sequences: list[Sequence]) -> list[Iterable[DraftToken]]:
        """Proposes how each sequence goes on. Only the first few tokens are read, so the rest need not be made."""


class Speculator:
    def __init__(self, drafter: Drafter, scheduler: Scheduler) -> None:
        self._drafter = drafter
        self._scheduler = scheduler

    def extend(self, chunks: list[ScheduledChunk], costs: StepCosts) -> list[ScheduledChunk]:
        """Adds drafts to a batch of decodes, using only spare time and pages. Recurrent state cannot undo a draft."""
        scheduler = self._scheduler
        if not all(chunk.is_decode for chunk in chunks) or scheduler.free_pages_reserved or scheduler.blocks.recurrent:
            return chunks
        drafts = defaultdict[int, list[int]](list)
        tokens, step_s = float(len(chunks)), costs.seconds(work_of(chunks))
        limit_s = min(chunk.sequence.limits.step_s for chunk in chunks)
        for index, drafted in self._best_first(chunks):
            chunk, row_s = chunks[index], costs.decode_s(1, chunks[index].stop)
            if drafted.chance * step_s <= tokens * row_s or step_s + row_s > limit_s:
                break
            if self._make_room(chunk, chunk.stop + len(drafts[index]) + 1):
                drafts[index].append(drafted.token_id)
                tokens, step_s = tokens + drafted.chance, step_s + row_s
        return [replace(chunk, draft=tuple(drafts[i])) if i in drafts else chunk for i, chunk in enumerate(chunks)]

    def _best_first(self, chunks: list[ScheduledChunk]) -> list[tuple[int, DraftToken]]:
        """Returns the draft tokens with their chunks' indices. The sort is stable, so a sequence's stay in order."""
        rooms = {index: room for index, chunk in enumerate(chunks) if (room := self._max_tokens(chunk)) > 0}
        drafts = self._drafter.draft([chunks[index].sequence for index in rooms])
        tokens = [(i, token) for i, draft in zip(rooms, drafts, strict=True) for token in islice(draft, rooms[i])]
        return sorted(tokens, key=lambda entry: -entry[1].chance)

    def _make_room(self, chunk: ScheduledChunk, tokens: int) -> bool:
        return chunk.table.has_room(tokens) or (self._scheduler.room_pages > 0 and chunk.table.grow(tokens))

    def _max_tokens(self, chunk: ScheduledChunk) -> int:
        """A draft ends with LongRoPE's short context, since the tokens after that need other KV."""
        sequence, short_context = chunk.sequence, self._scheduler.short_context
        if sequence.siblings or sequence.pending_logprobs:
            return 0
        end = short_context if short_context and not sequence.inputs.rope_offset else sequence.max_length
        return min(_MAX_DRAFT_TOKENS, min(end, sequence.max_length - 1) - chunk.stop)
