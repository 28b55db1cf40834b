"""Virtual time."""

import heapq
import itertools
import math
from collections.abc import Callable
from typing import Any


class VirtualClock:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[..., object], tuple[Any, ...]]] = []
        self._order = itertools.count()

    def at(self, time: float, action: Callable[..., object], *arguments: Any) -> None:
        heapq.heappush(self._events, (time, next(self._order), action, arguments))

    def after(self, delay_s: float, action: Callable[..., object], *arguments: Any) -> None:
        self.at(self.now + delay_s, action, *arguments)

    def every(self, interval_s: float, action: Callable[[], object]) -> None:
        """Repeats the action until it returns False."""

        def repeat() -> None:
            if action() is not False:
                self.after(interval_s, repeat)

        self.after(interval_s, repeat)

    def run_until(self, time: float = math.inf) -> None:
        while self._events and self._events[0][0] <= time:
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        if time < math.inf:
            self.now = time
