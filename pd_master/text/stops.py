"""Ends a text just before its first stop string, without ever letting the start of one through."""

from collections.abc import Sequence


class StopFilter:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found = False

    def add(self, text: str, *, last: bool = False) -> str:
        """The text that is now safe to show."""
        if not self._stops:
            return text
        text = self._held + text
        if matches := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.found = True
            return text[: min(matches)]
        safe, self._held = (text, "") if last else split_before_partial(text, self._stops)
        return safe


def split_before_partial(text: str, markers: Sequence[str]) -> tuple[str, str]:
    """The second part is the longest end of the text that begins one of the markers."""
    for at in range(max(0, len(text) - max(map(len, markers), default=0)), len(text)):
        if any(marker.startswith(text[at:]) for marker in markers):
            return text[:at], text[at:]
    return text, ""
