"""What a node keeps for streams whose master may die: their output tokens, and the records of background responses.

Tokens are noted as they are reported, so a node always has at least what any client has seen. They are kept for a while
after their attempt has ended, however it ended, since a client may have been cut off from the last of them. A master
can ask only with the stream's key, which it derives from the client's API key and request.
"""

from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from baton_common.protocol import messages
from baton_common.protocol.messages import (
    Attempt,
    FindStreamCommand,
    GenerateCommand,
    HeldChoice,
    HeldStream,
    KeepResponseCommand,
    NodeReport,
    SampledToken,
)

GRACE_S = 600.0
# Streams that are not running have this much room if they are small, and as much if they are large. So a few large
# records cannot push out everyone's tokens.
_MAX_BYTES, _LARGE_BYTES = 64 << 20, 128 << 10
_MAX_ANSWER_TOKENS = 2_000_000  # so that an answer fits in a message
_CHOICE_BYTES, _TOKEN_BYTES = 500, 4


@dataclass(eq=False)
class _Stream:
    key: str
    outputs: list[tuple[int, int, "array[int]"]] = field(default_factory=list)  # see `HeldChoice`; the latest last
    record: KeepResponseCommand | None = None
    owner: str = ""  # the master that sent the record
    attempts: int = 0  # how many are running

    @property
    def size_bytes(self) -> int:
        record_bytes = len(self.record.response) + len(self.record.body) + _CHOICE_BYTES if self.record else 0
        return record_bytes + sum(_CHOICE_BYTES + _TOKEN_BYTES * len(tokens) for *_, tokens in self.outputs)


class _Running(NamedTuple):
    stream: _Stream
    outputs: dict[int, "array[int]"]  # by choice
    awaited: set[int] | None  # in a handoff, which no abort ends: the choices that have yet to get their one token


class _IdleStreams:
    """The oldest first."""

    def __init__(self) -> None:
        self._entries = OrderedDict[_Stream, tuple[float, int]]()  # since when, and their sizes
        self._size_bytes = 0

    def add(self, stream: _Stream, now: float) -> None:
        self._entries[stream] = now, (size_bytes := stream.size_bytes)
        self._size_bytes += size_bytes

    def discard(self, stream: _Stream) -> None:
        self._size_bytes -= self._entries.pop(stream, (0, 0))[1]

    def pop_expired(self, now: float) -> Iterator[_Stream]:
        while self._entries:
            stream, (since, _) = next(iter(self._entries.items()))
            if self._size_bytes <= _MAX_BYTES and now - since < GRACE_S:
                return
            self.discard(stream)
            yield stream


class HeldStreams:
    """Sees what passes on the links to all masters, on the links' own thread."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._masters: set[str] = set()
        self._streams: dict[str, _Stream] = {}
        self._running: dict[Attempt, _Running] = {}
        self._small, self._large = _IdleStreams(), _IdleStreams()

    def attach(self, master: str) -> None:
        self._masters.add(master)

    def detach(self, master: str) -> None:
        self._masters.discard(master)
        for attempt in [each for each in self._running if each.master == master]:
            self._stop(attempt)

    def note_command(self, command: messages.Command) -> None:
        if isinstance(command, GenerateCommand) and command.stream is not None:
            self._stop(command.attempt)
            stream, first_index = self._take(command.stream.key), command.stream.first_index
            outputs = {choice.number: array("I", choice.token_ids) for choice in command.choices}
            stream.outputs += [(first_index + number, len(tokens), tokens) for number, tokens in outputs.items()]
            stream.attempts += 1
            self._running[command.attempt] = _Running(stream, outputs, set(outputs) if command.handoff else None)
        elif isinstance(command, messages.AbortCommand):
            self._stop(command.attempt)

    def note_report(self, report: NodeReport) -> None:
        for event in report.events if self._running else ():
            if isinstance(event, SampledToken) and (running := self._running.get(event.attempt)):
                running.outputs[event.choice].append(event.token_id)
                if running.awaited:
                    running.awaited.discard(event.choice)
                    if not running.awaited:
                        self._stop(event.attempt)
        self._expire()

    def keep(self, record: KeepResponseCommand, master: str) -> None:
        stream = self._take(record.key)
        if stream.record is None or stream.record.stage <= record.stage:
            stream.record, stream.owner = record, master
        if record.stage is messages.ResponseStage.DELETED:
            stream.outputs.clear()
        self._put_back(stream)

    def find(self, command: FindStreamCommand, master: str) -> HeldStream:
        """Being asked for starts a stream's grace period anew."""
        if command.key not in self._streams:
            return HeldStream(command.number)
        self._put_back(stream := self._take(command.key))
        choices, room = list[HeldChoice](), _MAX_ANSWER_TOKENS
        for index, start, tokens in reversed(stream.outputs) if command.whole else ():
            if (room := room - len(tokens)) >= 0:
                choices.append(HeldChoice(index, start, tuple(tokens)))
        if (record := stream.record) is None:
            return HeldStream(command.number, tuple(choices))
        runs_elsewhere = stream.owner != master and stream.owner in self._masters
        body = record.body if command.whole else ""
        return HeldStream(command.number, tuple(choices), record.stage, record.response, body, runs_elsewhere)

    def _stop(self, attempt: Attempt) -> None:
        if running := self._running.pop(attempt, None):
            running.stream.attempts -= 1
            self._put_back(running.stream)

    def _take(self, key: str) -> _Stream:
        stream = self._streams.setdefault(key, _Stream(key))
        self._small.discard(stream)
        self._large.discard(stream)
        return stream

    def _put_back(self, stream: _Stream) -> None:
        if not stream.attempts:
            (self._large if stream.size_bytes > _LARGE_BYTES else self._small).add(stream, self._clock())
            self._expire()

    def _expire(self) -> None:
        for idle in (self._small, self._large):
            for stream in idle.pop_expired(self._clock()):
                del self._streams[stream.key]
