"""Reads text that arrives in pieces as if it were all there.

A parser is a generator that reads through a `Cursor`, and is suspended wherever the text so far cannot decide. What it
finds is therefore the same however the text is cut, provided that no pattern could match more of it once it is longer:
a pattern must end in a fixed character or a look-ahead.
"""

from collections.abc import Callable, Generator, Sequence
from typing import TypeAlias, TypeVar

import regex

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]
Sink: TypeAlias = Callable[[str], None]
Pattern: TypeAlias = "regex.Pattern[str]"
Match: TypeAlias = "regex.Match[str]"


class Cursor:
    def __init__(self) -> None:
        self._text, self._at = "", 0
        self._ended = False
        self.recording: list[str] | None = None  # if it is a list, what is read is added to it

    def feed(self, text: str, *, last: bool) -> None:
        self._text, self._at, self._ended = self._text[self._at :] + text, 0, last

    def match(self, *patterns: Pattern) -> Reading["Match | None"]:
        """Reads what the first pattern matches that does so at the cursor."""
        for pattern in patterns:
            while (found := pattern.match(self._text, self._at, partial=not self._ended)) and found.partial:
                yield
            if found:
                self._read_to(found.end())
                return found
        return None

    def skip(self, text: str) -> Reading[bool]:
        """Reads this text if it comes next."""
        while not self._ended and len(self._text) - self._at < len(text) and text.startswith(self._text[self._at :]):
            yield
        if is_next := self._text.startswith(text, self._at):
            self._read_to(self._at + len(text))
        return is_next

    def until(self, patterns: Sequence[Pattern], sink: Sink) -> Reading["Match | None"]:
        """Reads through the nearest match or to the end. The text before goes to the sink as soon as it is certain."""
        while True:
            start, nearest = len(self._text), None
            for pattern in patterns:
                found = pattern.search(self._text, self._at, partial=not self._ended)
                if found and found.start() < start:
                    start, nearest = found.start(), found
            if before := self._read_to(start):
                sink(before)
            if nearest and not nearest.partial:
                self._read_to(nearest.end())
                return nearest
            if self._ended:
                return None
            yield

    def _read_to(self, end: int) -> str:
        text, self._at = self._text[self._at : end], end
        if self.recording is not None:
            self.recording.append(text)
        return text
