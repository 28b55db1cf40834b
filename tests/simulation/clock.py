"""Virtual time, and the one source of chance."""

import heapq
import itertools
import random


class Clock:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.now = 0.0
        self._events = []
        self._order = itertools.count()

    def at(self, time, action, *arguments):
        heapq.heappush(self._events, (time, next(self._order), action, arguments))

    def after(self, delay_s, action, *arguments):
        self.at(self.now + delay_s, action, *arguments)

    def every(self, interval_s, action):
        """Until the action returns False."""
        self.after(interval_s, lambda: action() is False or self.every(interval_s, action))

    def latency(self):
        """Mostly much less than a step, and now and then many steps."""
        return self.random.random() * (0.15 if self.chance(0.04) else 0.004)

    def chance(self, probability):
        return self.random.random() < probability

    def run_until(self, time):
        while self._events and self._events[0][0] <= time:
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        self.now = time


class Pipe:
    """One direction of a connection: it delays, and keeps the order."""

    def __init__(self, clock):
        self._clock = clock
        self._free_at = 0.0
        self.broken = False

    def send(self, action, *arguments):
        self._free_at = max(self._free_at, self._clock.now + self._clock.latency())
        self._clock.at(self._free_at, lambda: self.broken or action(*arguments))
