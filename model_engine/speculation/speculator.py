"""Which guesses a step tries: the likeliest, for as long as each raises the tokens expected in a second."""

from collections import defaultdict
from dataclasses import replace
from itertools import islice

from common.speed import Speed
from model_engine.scheduler import Scheduler
from model_engine.speculation.drafter import Drafter, Guess
from model_engine.step import Span, work_of

_MOST_GUESSES = 15  # for one log


class Speculator:
    def __init__(self, drafter: Drafter, scheduler: Scheduler) -> None:
        self._drafter = drafter
        self._scheduler = scheduler

    def extend(self, plan: list[Span], speed: Speed) -> list[Span]:
        """Guesses get only time and pages that nothing else wants. A slot's state could not forget a wrong one."""
        if not all(span.is_stream for span in plan) or self._scheduler.crowded or self._scheduler.space.slotted:
            return plan
        drafts = defaultdict[int, list[int]](list)
        tokens, step_s = float(len(plan)), speed.seconds(work_of(plan))
        limit_s = min(span.sequence.limits.step_s for span in plan)
        for index, guess in self._best_first(plan):
            span, row_s = plan[index], speed.streams_s(1, plan[index].stop)
            if guess.chance * step_s <= tokens * row_s or step_s + row_s > limit_s:
                break
            if self._make_room(span, span.stop + len(drafts[index]) + 1):
                drafts[index].append(guess.token_id)
                tokens, step_s = tokens + guess.chance, step_s + row_s
        return [replace(span, draft=tuple(drafts[i])) if i in drafts else span for i, span in enumerate(plan)]

    def _best_first(self, plan: list[Span]) -> list[tuple[int, Guess]]:
        """Each with its span's place in the plan. The sort is stable, so those of one log stay in order."""
        rooms = {index: room for index, span in enumerate(plan) if (room := _room_for_guesses(span)) > 0}
        drafts = self._drafter.draft([plan[index].sequence for index in rooms])
        guesses = [(i, guess) for i, draft in zip(rooms, drafts, strict=True) for guess in islice(draft, rooms[i])]
        return sorted(guesses, key=lambda entry: -entry[1].chance)

    def _make_room(self, span: Span, tokens: int) -> bool:
        fits = self._scheduler.space.pages_for(tokens) <= len(span.table.pages)
        return fits or (self._scheduler.spare_pages > 0 and span.table.grow(tokens))


def _room_for_guesses(span: Span) -> int:
    sequence = span.sequence
    if sequence.followers or sequence.unscored:
        return 0
    return min(_MOST_GUESSES, sequence.max_length - span.stop - 1)
