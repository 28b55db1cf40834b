"""What the node has to tell each master, gathered into one report a step."""

from collections.abc import Callable, Iterator

from common.messages import Event, Load, PromptScores, Report


class Outbox:
    def __init__(self) -> None:
        self._links: dict[str, Callable[[Report], None]] = {}
        self._events: dict[str, list[Event]] = {}
        self._last_load: Load | None = None
        # Set by the link's timer. Only the step loop sends, so a stuck engine falls silent.
        self.heartbeat_due = False

    def attach(self, master: str, send: Callable[[Report], None]) -> None:
        self._links[master] = send
        self._last_load = None

    def detach(self, master: str) -> None:
        del self._links[master]

    def reaches(self, master: str) -> bool:
        return master in self._links

    def add(self, event: Event) -> None:
        self._events.setdefault(event.attempt.master, []).append(event)

    def flush(self, load: Load) -> None:
        is_news = self.heartbeat_due or load != self._last_load
        self.heartbeat_due, self._last_load = False, load
        for master, send in self._links.items():
            if is_news or master in self._events:
                for events in _portions(self._events.get(master, [])):
                    send(Report(load, events))
        self._events.clear()


def _portions(events: list[Event]) -> Iterator[tuple[Event, ...]]:
    """A step can score a whole context. That would overflow one message, and stall the master that reads it."""
    start = 0
    for index, event in enumerate(events):
        if index > start and isinstance(event, PromptScores):
            yield tuple(events[start:index])
            start = index
    yield tuple(events[start:])
