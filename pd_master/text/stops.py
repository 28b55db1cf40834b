"""Ends a text just before its first stop string, without ever letting the start of one through.

A stop string may name a special token that the text leaves out, such as `<|im_start|>`. Such a token passes through the
filter as a stand-in: a lone surrogate, which no decoded text can hold.
"""

from collections.abc import Collection, Mapping, Sequence

_FIRST_SURROGATE = 0xD800


class StopStrings:
    """One request's stop strings. `hidden` has the spelling of each token that its text leaves out."""

    def __init__(self, strings: Sequence[str], hidden: Mapping[int, str]) -> None:
        named = [token_id for token_id, spelling in hidden.items() if any(spelling in string for string in strings)]
        named.sort(key=lambda token_id: -len(hidden[token_id]))  # one spelling may hold another
        self.stand_ins = {token_id: chr(code) for code, token_id in enumerate(named, _FIRST_SURROGATE)}
        self.stand_in_removal = dict.fromkeys(map(ord, self.stand_ins.values()))
        with_stand_ins = list(strings)
        for token_id, stand_in in self.stand_ins.items():
            with_stand_ins = [string.replace(hidden[token_id], stand_in) for string in with_stand_ins]
        # A model can also spell a token out. Each is mapped to the string as the client gave it.
        self.strings = dict(zip([*strings, *with_stand_ins], [*strings, *strings], strict=True))


class StopFilter:
    def __init__(self, stops: StopStrings) -> None:
        self._stops = stops
        self._held = ""
        self.found: str | None = None

    def add(self, text: str, token_id: int, *, last: bool = False) -> str:
        """Takes a token and its text, and returns the text that can no longer be part of a stop string."""
        stops = self._stops
        if not stops.strings:
            return text
        text = self._held + text + stops.stand_ins.get(token_id, "")
        if matches := [(at, given) for stop, given in stops.strings.items() if (at := text.find(stop)) >= 0]:
            at, self.found = min(matches)
            text = text[:at]
        elif not last:
            text, self._held = _split_before_partial(text, stops.strings)
        return text.translate(stops.stand_in_removal)


def _split_before_partial(text: str, markers: Collection[str]) -> tuple[str, str]:
    """Splits off the longest suffix of the text that could be the beginning of one of the markers."""
    for at in range(max(0, len(text) - max(map(len, markers), default=0)), len(text)):
        if any(marker.startswith(text[at:]) for marker in markers):
            return text[:at], text[at:]
    return text, ""
