"""What the node has to tell each master, gathered into one report a step."""

from collections.abc import Callable, Iterator, KeysView
from itertools import chain, zip_longest
from typing import Protocol

from baton_common.protocol.messages import Event, NodeLoad, NodeReport, PromptLogprobs, RoleName

_MAX_HASHES = 20_000  # in one report


class CachedPrefixHashes(Protocol):
    """The hashes that a prefix cache holds, which the masters route by."""

    def __iter__(self) -> Iterator[str]: ...

    def take_changes(self) -> dict[str, bool]: ...


class ReportOutbox:
    def __init__(self) -> None:
        self._links: dict[str, Callable[[NodeReport], None]] = {}
        self._events: dict[str, list[Event]] = {}
        self._last_loads: dict[str, NodeLoad] = {}
        # Set by the links' timers. Only the step loop sends, so a stuck engine falls silent.
        self.heartbeat_due = False

    @property
    def masters(self) -> KeysView[str]:
        return self._links.keys()

    @property
    def has_events(self) -> bool:
        return bool(self._events)

    def attach(self, master: str, send: Callable[[NodeReport], None]) -> None:
        self._links[master] = send

    def detach(self, master: str) -> None:
        del self._links[master]
        self._last_loads.pop(master, None)

    def add(self, event: Event) -> None:
        self._events.setdefault(event.attempt.master, []).append(event)

    def flush(self, role: RoleName, load_for: Callable[[str], NodeLoad], *indexes: CachedPrefixHashes) -> None:
        due, self.heartbeat_due = self.heartbeat_due, False
        changes = {name: present for index in indexes for name, present in index.take_changes().items()}
        for master, send in self._links.items():
            load, last = load_for(master), self._last_loads.get(master)
            news = dict.fromkeys(chain(*indexes), True) if last is None else changes
            if due or news or master in self._events or load != last:
                self._last_loads[master] = load
                portions = _portions(self._events.get(master, [])), _hashes(news, True), _hashes(news, False)
                for events, cached, evicted in zip_longest(*portions, fillvalue=()):
                    send(NodeReport(load, events, cached, evicted, role))
        self._events.clear()


def _hashes(changes: dict[str, bool], present: bool) -> list[tuple[str, ...]]:
    hashes = [page_hash for page_hash, is_present in changes.items() if is_present == present]
    return [tuple(hashes[start : start + _MAX_HASHES]) for start in range(0, len(hashes), _MAX_HASHES)]


def _portions(events: list[Event]) -> Iterator[tuple[Event, ...]]:
    """Splits events at each `PromptLogprobs`, since a whole context's would overflow a message and stall the master."""
    start = 0
    for index, event in enumerate(events):
        if index > start and isinstance(event, PromptLogprobs):
            yield tuple(events[start:index])
            start = index
    yield tuple(events[start:])
