"""A real node around a timed engine. The clock runs its step loop."""

from collections.abc import Callable
from typing import Any

from baton.plan.profile import SpeedProfile
from baton.plan.simulator.clock import VirtualClock
from baton.plan.simulator.fast_forward import FastForward
from baton.plan.simulator.timed_engine import timed_engine
from baton.role_hooks import ROLE_HOOKS
from baton_common.protocol.messages import RoleName
from model_engine.scheduling.scheduled_chunk import ScheduledChunk
from node_runtime.inbox import Inbox
from node_runtime.link.outbox import Outbox
from node_runtime.node import Node
from node_runtime.role import Role
from node_runtime.workplace import Workplace

LATENCY_S = 0.001  # of any message


class WakingInbox(Inbox):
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
        on_leap: Callable[[FastForward], None],
        *,
        caching: bool,
    ) -> None:
        self._clock = clock
        self._speed = profile.speed
        self._on_leap = on_leap
        self._now = 0.0  # a step is run as it begins, so this is ahead of the clock until it has ended
        self._leap: FastForward | None = None
        self._last_plan: list[ScheduledChunk] = []  # unless a message has come since
        self._turns = 0  # so that only the latest wake-up counts
        self._awake = False
        self.workplace = Workplace(
            timed_engine(profile, self._spend, caching=caching),
            WakingInbox(self._wake),
            Outbox(),
            lambda *arguments: create_sender(self, *arguments),
            lambda: self._now,
        )
        self.node = Node(Role(role, self.workplace, ROLE_HOOKS), None)
        self.post = self.workplace.inbox.post

    def send(self, action: Callable[..., object], *arguments: Any) -> None:
        self._clock.at(max(self._now, self._clock.now) + LATENCY_S, action, *arguments)

    def _spend(self, duration_s: float) -> None:
        self._now += duration_s

    def _wake(self) -> None:
        self._last_plan = []
        if self._leap is not None:
            self._leap.cut_short(self._clock.now)
            self._sleep_until(max(self._leap.ends_at, self._clock.now))
        elif not self._awake:
            self._sleep_until(self._clock.now)

    def _sleep_until(self, time: float) -> None:
        self._awake, self._turns = True, self._turns + 1
        self._clock.at(time, self._turn, self._turns)

    def _turn(self, number: int) -> None:
        if number != self._turns:
            return
        scheduler, self._now = self.workplace.engine.scheduler, self._clock.now
        if (leap := self._leap) is not None:
            self.node.note_time(leap.work, leap.step_s, leap.steps)
            leap.take(scheduler)
            self.send(self._on_leap, leap)
            self._leap, self._last_plan = None, []
        self.workplace.inbox.run_pending(wait=False)
        if leap := FastForward.ahead_of(scheduler, self._last_plan, self._speed, self._now):
            if not self._last_plan:
                self.node.report()
            self._leap = leap
            self._sleep_until(leap.ends_at)
        elif plan := self.node.step():
            self._last_plan = plan
            self._sleep_until(self._now)
        else:
            self._awake = False
