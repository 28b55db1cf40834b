"""The steps that have begun and not ended. A pipeline has one for each stage, so that no stage stands idle.

They end in the order in which they began. A prompt's next chunk may follow the last at once, but a stream must wait
for its token, so the streams are divided among the flights.
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from model_engine.cache.block_table import BlockTable
from model_engine.engine import Engine
from model_engine.step import Result, Span


class _Flight(NamedTuple):
    plan: list[Span]
    tables: list[BlockTable]  # so that the pages of a sequence that is removed meanwhile go to no other yet
    began_at: float


class Landing(NamedTuple):
    plan: list[Span]
    results: list[Result]
    began_at: float


class Flights:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._scheduler = engine.scheduler
        self._flights = deque[_Flight]()

    def __len__(self) -> int:
        return len(self._flights)

    @property
    def has_room(self) -> bool:
        return not self._flights or (len(self._flights) < self._engine.stages and not self._may_preempt)

    def share_of(self, plan: list[Span]) -> list[Span]:
        """Without the streams that the other flights should take."""
        if self._engine.stages == 1 or self._may_preempt:
            return plan
        share = -(-sum(sequence.uncomputed == 1 for sequence in self._scheduler.running) // self._engine.stages)
        left_out = set([span.sequence for span in plan if span.sequence.uncomputed == 1][share:])
        return [span for span in plan if span.sequence not in left_out]

    def launch(self, plan: list[Span], now: float) -> None:
        for span in plan:
            span.sequence.in_flight += span.stop - span.start
        self._flights.append(_Flight(plan, [span.table.share() for span in plan], now))
        self._engine.runner.begin(plan)

    def land(self, on_progress: Callable[[], None]) -> Landing:
        """Finishes the oldest, and commits it."""
        plan, tables, began_at = self._flights.popleft()
        gone = {span.sequence for span in plan if span.sequence.table is None}
        results = self._engine.runner.finish(plan, gone, on_progress)
        for span in plan:
            span.sequence.in_flight -= span.stop - span.start
        for table in tables:
            table.release()
        self._scheduler.commit([span for span in plan if span.sequence not in gone], results)
        return Landing(plan, results, began_at)

    @property
    def _may_preempt(self) -> bool:
        """Whether a plan might, which must not befall a sequence in flight."""
        space, needed = self._scheduler.space, 0
        for sequence in self._scheduler.running:  # one that has moved here may lack pages for much of its log
            assert sequence.table is not None
            needed += max(1, space.pages_for(len(sequence.token_ids)) - len(sequence.table.pages))
        return space.pages.available < needed or self._scheduler.recall_is_due
