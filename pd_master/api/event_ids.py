"""Gives each server-sent event an id from which any master can continue its stream, with no store that they share.

A reply is a function of its request, its nonce and its tokens: the seeds, the ids and the time all derive from the
nonce. The client sends the request again, and the id has the nonce and how far each choice had got. The nodes have the
tokens, or else sample them again. So a master makes the whole reply anew, and sends only what follows that id.

Events come in *groups*: the reply's first events, those of one delta, and its last events. The choices' deltas may come
in another order the second time, which is why the id counts them by choice.
"""

import hashlib
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from pd_master.api.dialects.base import StreamFormatter
from pd_master.api.responses import Json, encode_json
from pd_master.errors import RequestError, invalid
from pd_master.serving.request import Delta

HEADER = "Last-Event-ID"
MAX_CHOICES = 128  # an id grows with its stream's choices, so a stream with more has none

_FIRST, _LAST = "a", "z"  # these name two groups, and a choice's index names that of its latest delta
_CHECK_DIGITS = 8
_NUMBER = "[0-9]{1,9}"
_ID = re.compile(
    rf"(?P<nonce>[0-9a-f]{{24}})(?P<check>[0-9a-f]{{{_CHECK_DIGITS}}}):(?P<counts>{_NUMBER}(\.{_NUMBER})*)"
    rf":(?P<digest>[0-9a-f]{{1,8}}):(?P<group>{_FIRST}|{_LAST}|{_NUMBER}):(?P<left>{_NUMBER})"
    rf":(?P<idle>{_NUMBER}):(?P<cached>{_NUMBER})"
)


def stream_key(*parts: str | bytes) -> str:
    """The name under which nodes hold a stream. It cannot be derived without all of its parts."""
    digests = (hashlib.sha256(part.encode() if isinstance(part, str) else part).digest() for part in parts)
    return hashlib.sha256(b"".join(digests)).hexdigest()[:32]


def not_resumable(problem: str = "it is not from this request; send the same body with the same key") -> RequestError:
    return invalid(HEADER, problem, "invalid_event_id")


@dataclass(frozen=True)
class StreamPosition:
    event_id: str
    nonce: str
    check: str  # the first digits of the stream's key
    counts: list[int]  # how many deltas of each choice have begun
    digest: int  # of their tokens
    group: str  # the latest that has begun
    left: int  # how many of its events follow
    idle: int  # how many times the stream has been kept alive
    cached_tokens: int  # for the usage, which would otherwise count the whole prompt as cached

    @classmethod
    def parse(cls, event_id: str) -> "StreamPosition":
        if (match := _ID.fullmatch(event_id)) is None:
            raise not_resumable("it is not the id of an event of this server")
        counts, digest = list(map(int, match["counts"].split("."))), int(match["digest"], 16)
        left, idle, cached = map(int, match.group("left", "idle", "cached"))
        return cls(event_id, match["nonce"], match["check"], counts, digest, match["group"], left, idle, cached)

    def require_stream(self, key: str, choices: int) -> None:
        if not key.startswith(self.check) or len(self.counts) != choices:
            raise not_resumable()


class EventFramer:
    """Turns a reply into the text of its events. It leaves out those up to `resumed`, which the client has."""

    def __init__(
        self, reply: StreamFormatter[Any], key: str, choices: int, resumed: StreamPosition | None, *, sends_ids: bool
    ) -> None:
        """Without a `key`, events have no ids. If they only are not sent, the launcher can still resume the stream."""
        self._sends_ids = sends_ids and bool(key)
        self._reply, self._resumed = reply, resumed
        self._prefix = key and f"{reply.trace.nonce}{key[:_CHECK_DIGITS]}:"
        self._counts, self._count_texts, self._digest = [0] * choices, ["0"] * choices, 0
        self._group, self._idle = _FIRST, resumed.idle if resumed else 0
        self._suffix = ""
        self._update_suffix()
        self._unseen = sum(resumed.counts) if resumed else 0  # the deltas that the client has and this has not
        self._unsent: list[Json] = []  # the rest of the group within which the client was cut off
        self._early: list[Delta] = []  # new deltas of one choice, while another still catches up
        self._first_events = list(reply.first_events())
        reply.skip_idle_events(self._idle)
        # What a client that has all the text so far would resume from.
        self.last_id = resumed.event_id if resumed else self._prefix and self._id(len(self._first_events))

    def first(self) -> str:
        if self._resumed is None:
            return self._framed(self._first_events)
        return self._framed(self._rest_of(self._first_events)) if self._resumed.group == _FIRST else ""

    def delta(self, delta: Delta, encoder: Callable[[Any], str] = encode_json) -> str:
        if self._unseen:
            return self._catch_up(delta, encoder)
        return self._framed(self._advance(delta), encoder)

    def idle(self) -> str:
        """Clients give up on a silent stream, and some do not count comments. So these are the dialect's own events."""
        if self._unseen or not (events := list(self._reply.idle_events())):
            return ": catching up\n\n" if self._unseen else ""
        self._idle += 1
        self._update_suffix()
        self.last_id = self._prefix and self._id(0)
        return self._unnumbered(events)

    def last(self) -> str:
        if self._unseen:
            raise diverged(HEADER)
        frames = self._frames(self._reply.last_events()) + [self._reply.terminator] * bool(self._reply.terminator)
        self._group, last_id = _LAST, self.last_id
        text = self._numbered(self._rest_of(frames) if self._resumed and self._resumed.group == _LAST else frames)
        self.last_id = last_id  # an error may yet take this text's place
        return text

    def error(self, error: RequestError) -> str:
        """These repeat the last id, so that the client can resume elsewhere after a master has shut down."""
        return self._unnumbered(self._reply.error_events(error)) + self._reply.terminator

    def _catch_up(self, delta: Delta, encoder: Callable[[Any], str]) -> str:
        resumed, index = self._resumed, delta.index
        assert resumed is not None
        if self._counts[index] == resumed.counts[index]:
            self._early.append(delta)
            return ""
        events = self._advance(delta)
        if self._group == resumed.group:
            self._unsent = self._rest_of(events)
        self._unseen -= 1
        if self._unseen:
            return ""
        if self._digest != resumed.digest:
            raise diverged(HEADER)
        self._group = resumed.group
        return self._framed(self._unsent, encoder) + "".join([self.delta(each, encoder) for each in self._early])

    def _advance(self, delta: Delta) -> list[Json]:
        index = delta.index
        count = self._counts[index] = self._counts[index] + 1
        self._count_texts[index], self._group = str(count), str(index)
        for token_id in delta.token_ids:  # a sum, so that the order of the choices does not matter
            self._digest = (self._digest + (token_id + 1) * ((count << 8 | index) * 2654435761 | 1)) & 0xFFFFFFFF
        if count == 1:
            self._update_suffix()
        return list(self._reply.events(delta))

    def _update_suffix(self) -> None:
        self._suffix = f":{self._idle}:{self._reply.trace.usage_cached_tokens}"

    def _rest_of(self, group: list[Any]) -> list[Any]:
        assert self._resumed is not None
        return group[max(0, len(group) - self._resumed.left) :]

    def _id(self, left: int) -> str:
        return f"{self._prefix}{'.'.join(self._count_texts)}:{self._digest:x}:{self._group}:{left}{self._suffix}"

    def _frames(self, events: Iterable[Json], encoder: Callable[[Any], str] = encode_json) -> list[str]:
        return [self._reply.frame(event, encoder(event)) for event in events]

    def _framed(self, events: list[Json], encoder: Callable[[Any], str] = encode_json) -> str:
        return self._numbered(self._frames(events, encoder))

    def _numbered(self, frames: list[str]) -> str:
        if not self._prefix:
            return "".join(frames)
        text, left = "", len(frames)
        for frame in frames:
            self.last_id = self._id(left := left - 1)
            text += f"id: {self.last_id}\n{frame}" if self._sends_ids else frame
        return text

    def _unnumbered(self, events: Iterable[Json]) -> str:
        return "".join([f"id: {self.last_id}\n{frame}" if self._sends_ids else frame for frame in self._frames(events)])


def diverged(param: str) -> RequestError:
    problem = "no node has all of this stream's tokens, and sampling them again does not repeat them; start anew"
    return RequestError(409, "stream_diverged", f"{param}: {problem}", param)
