"""Exponential backoff for restarts: a child that keeps dying waits twice as long each time."""

from typing import Generic, TypeVar

Child = TypeVar("Child")

_FIRST_DELAY_S, _LONGEST_DELAY_S = 0.5, 30.0
_STABLE_S = 60.0  # the backoff is reset for a child that lived this long


class RestartBackoff(Generic[Child]):
    def __init__(self) -> None:
        self._due_at: dict[Child, float] = {}
        self._last: dict[Child, tuple[float, float]] = {}  # the time of its last restart, and the delay before it

    def schedule(self, child: Child, now: float, *, failed: bool) -> float:
        """Schedules the child's restart, and returns the delay in seconds."""
        restarted_at, last_delay_s = self._last.get(child, (now, 0.0))
        delay_s = _FIRST_DELAY_S
        if failed and now - restarted_at < _STABLE_S:
            delay_s = min(max(delay_s, 2 * last_delay_s), _LONGEST_DELAY_S)
        self._due_at[child] = now + delay_s
        self._last[child] = now + delay_s, delay_s
        return delay_s

    def forget(self, child: Child) -> None:
        self._due_at.pop(child, None)
        self._last.pop(child, None)

    def take_due(self, now: float) -> list[Child]:
        due = [child for child, at in self._due_at.items() if at <= now]
        for child in due:
            del self._due_at[child]
        return due
