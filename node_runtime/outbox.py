"""What the node has to tell each master, gathered into one report a step."""

from collections.abc import Callable, Iterator, KeysView

from common.messages import Event, Load, PromptScores, Report


class Outbox:
    def __init__(self) -> None:
        self._links: dict[str, Callable[[Report], None]] = {}
        self._events: dict[str, list[Event]] = {}
        self._last_loads: dict[str, Load] = {}
        # Set by the links' timers. Only the step loop sends, so a stuck engine falls silent.
        self.heartbeat_due = False

    @property
    def masters(self) -> KeysView[str]:
        return self._links.keys()

    @property
    def has_events(self) -> bool:
        return bool(self._events)

    def attach(self, master: str, send: Callable[[Report], None]) -> None:
        self._links[master] = send

    def detach(self, master: str) -> None:
        del self._links[master]
        self._last_loads.pop(master, None)

    def add(self, event: Event) -> None:
        self._events.setdefault(event.attempt.master, []).append(event)

    def flush(self, load_for: Callable[[str], Load]) -> None:
        due, self.heartbeat_due = self.heartbeat_due, False
        for master, send in self._links.items():
            load = load_for(master)
            if due or master in self._events or load != self._last_loads.get(master):
                self._last_loads[master] = load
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
