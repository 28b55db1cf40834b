"""A real node around a timed engine. The clock runs its step loop."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from baton.plan.profile import SpeedProfile
from baton.plan.simulator.clock import VirtualClock
from baton.plan.simulator.fast_forward import SkippedSimulationSteps
from baton.plan.simulator.timed_engine import timed_engine
from baton.role_hooks import role_hooks
from baton_common.protocol.messages import RoleName
from model_engine.scheduling.scheduled_chunk import ScheduledChunk
from node_runtime.inbox import StepLoopInbox
from node_runtime.node import NodeStepLoop

LATENCY_S = 0.001  # of any message


class SimulatedInbox(StepLoopInbox):
    def __init__(self, wake: Callable[[], None]) -> None:
        super().__init__()
        self._wake = wake

    def post(self, task: Callable[[], object]) -> None:
        super().post(task)
        self._wake()


class SimulatedNode:
    def __init__(
        self,
        clock: VirtualClock,
        profile: SpeedProfile,
        role: RoleName,
        create_sender: Callable[..., Any],
        on_skip: Callable[[SkippedSimulationSteps], None],
        *,
        caching: bool,
    ) -> None:
        self._clock = clock
        self._profile, self._costs = profile, profile.costs
        self.neighbours: list[SimulatedNode] = []  # that share its cores
        self._busy_until = -math.inf
        self._on_skip = on_skip
        self._now = 0.0  # a step is run as it begins, so this is ahead of the clock until it has ended
        self._skip: SkippedSimulationSteps | None = None
        self._last_chunks: list[ScheduledChunk] = []  # unless a message has come since
        self._wake_ups = 0  # so that only the latest wake-up counts
        self._is_waiting = True  # for a message
        engine, inbox = timed_engine(profile, self._spend, caching=caching), SimulatedInbox(self._wake)
        self.node = NodeStepLoop(role, engine, inbox, role_hooks, partial(create_sender, self), lambda: self._now)
        self.scheduler, self.leases, self.post = engine.scheduler, self.node.leases, inbox.post

    def send(self, action: Callable[..., object], *arguments: Any) -> None:
        self._clock.at(max(self._now, self._clock.now) + LATENCY_S, action, *arguments)

    def _spend(self, duration_s: float) -> None:
        """Each doubling of the busy nodes on its cores multiplies the time by the profile's slowdown."""
        busy = 1 + sum(each._busy_until >= self._now for each in self.neighbours)
        self._now = self._busy_until = self._now + duration_s * self._profile.shared_slowdown ** math.log2(busy)

    def _wake(self) -> None:
        self._last_chunks = []
        if self._skip is not None:
            self._skip.cut_short(self._clock.now)
            self._sleep_until(max(self._skip.ends_at, self._clock.now))
        elif self._is_waiting:
            self._sleep_until(self._clock.now)

    def _sleep_until(self, time: float) -> None:
        self._is_waiting, self._wake_ups = False, self._wake_ups + 1
        self._clock.at(time, self._run_loop, self._wake_ups)

    def _skip_ahead(self) -> SkippedSimulationSteps | None:
        """A stream that is migrating must report each token, since its target goes on from the master's log."""
        if self.node.migration.transfers or not self._profile.has_steady_steps:
            return None
        return SkippedSimulationSteps.ahead_of(self.scheduler, self._last_chunks, self._costs, self._now)

    def _run_loop(self, number: int) -> None:
        if number != self._wake_ups:
            return
        scheduler, self._now = self.scheduler, self._clock.now
        if (skip := self._skip) is not None:
            self.node.record_time(skip.work, skip.step_s, skip.steps)
            skip.take(scheduler)
            self.send(self._on_skip, skip)
            self._skip, self._last_chunks = None, []
        self.node.inbox.run_pending(wait_s=0)
        if (wait_s := self.node.handoff_wait_s) > LATENCY_S / 100:
            self.node.report()
            self._sleep_until(self._now + wait_s)
            self._is_waiting = True
        elif skip := self._skip_ahead():
            if not self._last_chunks:
                self.node.report()
            self._skip = skip
            self._sleep_until(skip.ends_at)
        else:
            is_usual = all(each.handed_over_at is None for each in scheduler.running)  # no stream arrives
            chunks = self.node.step()
            self._last_chunks = chunks if is_usual else []
            if chunks:
                self._sleep_until(self._now)
            else:
                self._is_waiting = True
