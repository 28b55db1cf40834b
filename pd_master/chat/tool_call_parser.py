"""Takes tool calls out of the output, as its text arrives.

A call is held back until its JSON is whole. So one that is cut short, malformed or to an unknown function
is never reported as a call; it comes out as the text that it is.
"""

import json
import re
import secrets
from collections.abc import Set
from enum import Enum, auto
from typing import NamedTuple, NoReturn

from pd_master.chat.tools import ToolCallFormat
from pd_master.text.stops import split_before_partial


class ToolCall(NamedTuple):
    number: int  # its index among the tool calls of its choice
    id: str
    name: str
    arguments: str  # a JSON object, just as the model wrote it


class _ToolParserState(Enum):
    CONTENT = auto()
    CALL = auto()  # the held text starts with the opener, or with the space before it
    AFTER_CALL = auto()  # the closer may follow


class ToolCallParser:
    def __init__(self, call_format: ToolCallFormat, names: Set[str], *, parallel: bool) -> None:
        self._format = call_format
        self._names = names
        self._parallel = parallel
        self._state = _ToolParserState.CONTENT if call_format.opener else _ToolParserState.CALL
        self._held = ""
        self.calls: list[ToolCall] = []

    @property
    def done(self) -> bool:
        """Whether the only tool call that is allowed has been made, which ends the output."""
        return bool(self.calls) and not self._parallel

    def add(self, text: str, *, last: bool) -> tuple[str, list[ToolCall]]:
        """Returns the content and the tool calls that are now certain."""
        self._held += text
        content, known, state = "", len(self.calls), None
        while state is not self._state and not self.done:
            match state := self._state:
                case _ToolParserState.CONTENT:
                    content += self._read_content()
                case _ToolParserState.CALL:
                    content += self._read_call(may_be_whole="}" in text)
                case _ToolParserState.AFTER_CALL:
                    self._skip_closer()
        if last and self._state is not _ToolParserState.AFTER_CALL and (self._held.strip() or not self.calls):
            content += self._held
        return content, self.calls[known:]

    def _read_content(self) -> str:
        """Trailing whitespace is held back too, since whitespace before a tool call is not content."""
        opener = self._format.opener
        if not opener:
            return self._take(len(self._held))
        before, found, _ = self._held.partition(opener)
        if found:
            self._state = _ToolParserState.CALL
        else:
            before, _ = split_before_partial(before, [opener])
        return self._take(len(before.rstrip()))

    def _read_call(self, *, may_be_whole: bool) -> str:
        body = self._held.lstrip().removeprefix(self._format.opener).lstrip()
        begins_object = body.startswith("{")
        length = _json_length(body) if begins_object and may_be_whole else 0
        if not body or (begins_object and not length):
            return ""
        text = self._take(len(self._held) - len(body) + length)
        members = _members(body[:length])
        name = json.loads(members["name"]) if members.get("name", "").startswith('"') else None
        arguments = members.get("arguments", members.get("parameters", "{}"))
        if name not in self._names or not arguments.startswith("{"):
            self._state = _ToolParserState.CONTENT
            return text
        self.calls.append(ToolCall(len(self.calls), f"call_{secrets.token_hex(12)}", str(name), arguments))
        self._state = _ToolParserState.AFTER_CALL
        return ""

    def _skip_closer(self) -> None:
        rest = self._held.lstrip()
        if rest.startswith(self._format.closer):
            self._held, self._state = rest.removeprefix(self._format.closer), _ToolParserState.CONTENT
        elif not self._format.closer.startswith(rest):
            self._state = _ToolParserState.CONTENT

    def _take(self, length: int) -> str:
        taken, self._held = self._held[:length], self._held[length:]
        return taken


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


_DECODER = json.JSONDecoder(parse_int=str, parse_constant=_no_constant)  # `int` refuses a very long number
_KEY = re.compile(r'\s*,?\s*("(?:[^"\\]|\\.)*")\s*:\s*')


def _json_length(text: str) -> int:
    """Returns the length of the JSON value at the text's start, or 0 if there is no complete one."""
    try:
        return _DECODER.raw_decode(text)[1]
    except (ValueError, RecursionError):
        return 0


def _members(text: str) -> dict[str, str]:
    """Returns a valid object's values as unparsed text, since parsing a number and writing it again can change it."""
    members, at = {}, 1
    while key := _KEY.match(text, at):
        at = key.end() + _json_length(text[key.end() :])
        members[json.loads(key[1])] = text[key.end() : at]
    return members
