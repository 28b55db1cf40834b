"""Steps that need not be simulated one by one.

While a node has only streams, with pages to spare and none about to end, each step adds a token to each and decides
nothing. Most steps are like that. They are taken at once, up to the first at which something else happens.
"""

import math
from dataclasses import dataclass

from baton.plan.timed_engine import ANSWER_TOKEN_ID
from common.speed import Speed
from model_engine.scheduler import Scheduler

_MAX_STEPS = 128  # the master's view of the node is that much out of date


@dataclass
class Leap:
    began_at: float
    steps: int
    step_s: float

    @classmethod
    def ahead_of(cls, scheduler: Scheduler, speed: Speed, now: float) -> "Leap | None":
        streams = scheduler.running
        if not streams or scheduler.waiting:
            return None
        steps = min(_MAX_STEPS, (scheduler.space.pages.available // len(streams) - 1) * scheduler.space.page_size)
        positions = 0
        for stream in streams:
            length = len(stream.token_ids)
            if stream.computed + 1 < length or not stream.started:
                return None
            steps, positions = min(steps, stream.max_length - length - 1), positions + length
        if steps < 1:
            return None
        return cls(now, steps, speed.step_s + speed.streams_s(len(streams), positions + len(streams) * steps // 2))

    @property
    def ends_at(self) -> float:
        return self.began_at + self.steps * self.step_s

    def cut_short(self, now: float) -> None:
        """To the end of the step that runs now."""
        self.steps = max(1, min(self.steps, math.ceil((now - self.began_at) / self.step_s)))

    def take(self, scheduler: Scheduler) -> None:
        tokens = [ANSWER_TOKEN_ID] * self.steps
        for stream in scheduler.running:
            assert stream.table is not None
            stream.token_ids += tokens
            stream.computed += self.steps
            stream.table.grow(stream.computed)
            scheduler.reuse.publish(stream, since=stream.computed - self.steps)
        scheduler.tokens_computed += self.steps * len(scheduler.running)
