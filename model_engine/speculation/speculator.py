"""What a source of guesses has to offer.

Which guesses a step tries: the likeliest, for as long as each raises the tokens expected in a second.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from typing import NamedTuple, Protocol

from baton_common.scheduling.step_costs import StepCosts
from model_engine.scheduling.scheduled_chunk import ScheduledChunk, work_of
from model_engine.scheduling.scheduler import Scheduler
from model_engine.scheduling.sequence import Sequence

_MOST_GUESSES = 15  # for one log


class DraftToken(NamedTuple):
    token_id: int
    chance: float  # that it is right, and all the guesses before it


class Drafter(Protocol):
    def draft(self, sequences: list[Sequence]) -> list[Iterable[DraftToken]]:
        """How each log may go on. Only the first few guesses are read, so the rest need not be made."""


class Speculator:
    def __init__(self, drafter: Drafter, scheduler: Scheduler) -> None:
        self._drafter = drafter
        self._scheduler = scheduler

    def extend(self, plan: list[ScheduledChunk], speed: StepCosts) -> list[ScheduledChunk]:
        """Guesses get only time and pages that nothing else wants. A slot's state could not forget a wrong one."""
        if not all(chunk.is_stream for chunk in plan) or self._scheduler.crowded or self._scheduler.blocks.recurrent:
            return plan
        drafts = defaultdict[int, list[int]](list)
        tokens, step_s = float(len(plan)), speed.seconds(work_of(plan))
        limit_s = min(chunk.sequence.limits.step_s for chunk in plan)
        for index, guess in self._best_first(plan):
            chunk, row_s = plan[index], speed.decode_s(1, plan[index].stop)
            if guess.chance * step_s <= tokens * row_s or step_s + row_s > limit_s:
                break
            if self._make_room(chunk, chunk.stop + len(drafts[index]) + 1):
                drafts[index].append(guess.token_id)
                tokens, step_s = tokens + guess.chance, step_s + row_s
        return [replace(chunk, draft=tuple(drafts[i])) if i in drafts else chunk for i, chunk in enumerate(plan)]

    def _best_first(self, plan: list[ScheduledChunk]) -> list[tuple[int, DraftToken]]:
        """Each with its span's place in the plan. The sort is stable, so those of one log stay in order."""
        rooms = {index: room for index, chunk in enumerate(plan) if (room := _room_for_guesses(chunk)) > 0}
        drafts = self._drafter.draft([plan[index].sequence for index in rooms])
        guesses = [(i, guess) for i, draft in zip(rooms, drafts, strict=True) for guess in islice(draft, rooms[i])]
        return sorted(guesses, key=lambda entry: -entry[1].chance)

    def _make_room(self, chunk: ScheduledChunk, tokens: int) -> bool:
        fits = self._scheduler.blocks.pages_for(tokens) <= len(chunk.table.pages)
        return fits or (self._scheduler.spare_pages > 0 and chunk.table.grow(tokens))


def _room_for_guesses(chunk: ScheduledChunk) -> int:
    sequence = chunk.sequence
    if sequence.followers or sequence.pending_logprobs:
        return 0
    return min(_MOST_GUESSES, sequence.max_length - chunk.stop - 1)
