"""Virtual time, and the one source of chance."""

import random

from baton.plan.simulator import clock


class Clock(clock.VirtualClock):
    def __init__(self, seed):
        super().__init__()
        self.random = random.Random(seed)

    def latency(self):
        """Mostly much less than a step, and now and then many steps."""
        return self.random.random() * (0.15 if self.chance(0.04) else 0.004)

    def chance(self, probability):
        return self.random.random() < probability


class Pipe:
    """One direction of a connection: it delays, and keeps the order."""

    def __init__(self, clock):
        self._clock = clock
        self._free_at = 0.0
        self.broken = False

    def stall(self, seconds):
        self._free_at = max(self._free_at, self._clock.now + seconds)

    def send(self, action, *arguments):
        self._free_at = max(self._free_at, self._clock.now + self._clock.latency())
        self._clock.at(self._free_at, lambda: self.broken or action(*arguments))
