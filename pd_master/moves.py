"""Streams on their way from a node that drains, or has turned to prefill, to another.

A stream runs on while its KV is copied under the number of its next attempt. That attempt begins only once
the copy is whole, so a move that is turned away or loses its target costs the stream nothing.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from common.latency import Limits
from common.messages import Abort, Attempt, Move
from pd_master.actions import Send
from pd_master.forecast import Forecast
from pd_master.generation import Generation
from pd_master.registry import Member, Room
from pd_master.selectors import Selector
from pd_master.token_log import TokenLog

# A target catches up on each stream that it takes over, and a few at a time keep that step short.
_AT_ONCE = 2


@dataclass(frozen=True)
class Passage:
    source: Member
    target: Member
    attempt: Attempt
    room: Room


class Moves:
    def __init__(self, select: Selector, limits: Limits, timeout_s: float) -> None:
        self._limits = limits
        self._select = select
        self._timeout_s = timeout_s
        self._passages: dict[Generation, Passage] = {}

    def get(self, generation: Generation) -> Passage | None:
        return self._passages.get(generation)

    def towards(self, target: Member) -> list[Generation]:
        return [generation for generation, passage in self._passages.items() if passage.target is target]

    @property
    def paths(self) -> dict[Generation, tuple[Member, Member]]:
        return {generation: (passage.source, passage.target) for generation, passage in self._passages.items()}

    def target_without_kv(self, generation: Generation, source: Member, candidates: list[Member]) -> Member | None:
        """Where the stream can compute its KV again, if the source reaches none of the nodes that have room for it."""
        if generation in self._passages or all(map(source.reaches, candidates)):
            return None
        targets = _with_room(generation.log, candidates)
        return None if not targets or any(map(source.reaches, targets)) else self._best(generation.log, targets)

    def start(self, generation: Generation, source: Member, candidates: list[Member]) -> list[Send]:
        """Does nothing if the stream must wait for its turn, or for room."""
        if generation in self._passages or sum(each.source is source for each in self._passages.values()) >= _AT_ONCE:
            return []
        if not (targets := _with_room(generation.log, filter(source.reaches, candidates))):
            return []
        target = self._best(generation.log, targets)
        passage = Passage(source, target, generation.new_attempt(), room_of(generation.log, target))
        self._passages[generation] = passage
        target.incoming[generation.id] = passage.room
        return [Send(source, Move(generation.attempt, passage.attempt, target.info.kv_address, self._timeout_s))]

    def finish(self, generation: Generation) -> Passage:
        passage = self._passages.pop(generation)
        del passage.target.incoming[generation.id]
        return passage

    def cancel(self, generation: Generation) -> list[Send]:
        if generation not in self._passages:
            return []
        passage = self.finish(generation)
        return [Send(passage.target, Abort(passage.attempt))]

    def _best(self, log: TokenLog, targets: list[Member]) -> Member:
        return self._select(targets, Forecast(log, self._limits, targets).writing_cost)


def _with_room(log: TokenLog, members: Iterable[Member]) -> list[Member]:
    return [member for member in members if member.has(room_of(log, member))]


def room_of(log: TokenLog, target: Member) -> Room:
    """What it holds there while it runs. The choices share the prompt's full pages."""
    shared = len(log.prompt) // target.info.page_size
    own = [target.pages_for(len(log.prompt) + len(answer) + 1) - shared for answer in log.answers.values()]
    return Room(shared + sum(own), len(own))
