"""Splits a reply into reasoning, content and tool calls, as its text arrives.

A call begins once its markup has named a function that the request offers. Until then its text is held back, and it
comes out as content if it turns out to be something else. In a stream, the arguments then follow as they are written.
In a whole reply, a call is reported only if it ends with valid arguments, and is content otherwise.
"""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import NamedTuple, NoReturn

import regex

from pd_master.chat.arguments_parser import read_json, read_pairs
from pd_master.chat.cursor import Cursor, Match, Pattern, Reading
from pd_master.chat.json_values import to_json
from pd_master.chat.markup_patterns import SPACE, CallPatterns, patterns_of
from pd_master.chat.output_format import OutputFormat, ReasoningState
from pd_master.chat.reply_format import CallObject

_MEMBER = regex.compile(rf'{SPACE}(?:,{SPACE})?"(\w{{1,64}})"{SPACE}:{SPACE}(?=(\S))')
_OBJECT_END = regex.compile(SPACE + r"\}")
_MORE_TEXT = regex.compile(r"(?=\s{0,40}\S|\s{41})")


class ToolCall(NamedTuple):
    """A call, or a part of one. The `arguments` of a call's parts join into a JSON object."""

    number: int  # its index among the tool calls of its choice
    id: str
    name: str
    arguments: str
    begins: bool = True
    ends: bool = True  # never true of a call that is cut short


def join_parts(parts: Iterable[ToolCall]) -> list[ToolCall]:
    calls = [list(own) for _, own in groupby(parts, lambda part: part.number)]
    return [own[0]._replace(arguments="".join(part.arguments for part in own), ends=own[-1].ends) for own in calls]


@dataclass(slots=True)
class Parsed:
    """What has become certain. A client that needs their order may take it to be that of the fields."""

    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class ReplyParser:
    def __init__(self, output: OutputFormat, *, streamed: bool, nonce: bytes = b"") -> None:
        self._nonce = nonce  # from which the calls' ids derive
        self.calls = 0
        self.done = False  # whether the only call that is allowed has been made, which ends the output
        self._output, self._tools = output, output.tool_set
        self._streamed = streamed
        self._patterns = patterns_of(output.reply)
        self._cursor, self._parsed = Cursor(), Parsed()
        self._name: str | None = None  # of the call that has begun
        self._id = ""
        self._arguments: list[str] = []  # in a whole reply, those that are held back
        self._reading = self._reply()

    def add(self, text: str, *, last: bool) -> Parsed:
        self._cursor.feed(text, last=last)
        next(self._reading, None)
        parsed, self._parsed = self._parsed, Parsed()
        if parsed.tool_calls:
            parsed.tool_calls = join_parts(parsed.tool_calls)
        return parsed

    def _reply(self) -> Reading[None]:
        cursor, patterns, reply = self._cursor, self._patterns, self._output.reply
        yield from self._leading_reasoning()
        anywhere = list(patterns.around_content)
        at_start: list[Pattern] = []
        if reply.content.opener:  # the reply is a series of sections, in any order
            anywhere.insert(0, patterns.reasoning_start)
        if self._tools.functions:
            anywhere[:0] = patterns.declared_start
            if patterns.calls and reply.calls:
                (at_start if reply.calls.is_bare else anywhere).insert(0, patterns.calls.first)
        while not self.done:
            found = (yield from cursor.match(*at_start)) or (yield from cursor.until(anywhere, self._add_content))
            if found is None:
                return
            if found.re is patterns.reasoning_start:
                yield from self._reasoning()
            elif patterns.calls and found.re is patterns.calls.first:
                yield from self._calls(found, patterns.calls)
                at_start = at_start if reply.content.opener else []
            elif found.re in patterns.declared_start:
                yield from self._declared_calls(found)
            if self.calls and not (yield from cursor.match(_MORE_TEXT)):
                return

    def _leading_reasoning(self) -> Reading[None]:
        state = self._output.reasoning_state
        if state is ReasoningState.UNDECIDED and (yield from self._cursor.match(self._patterns.reasoning_start)):
            state = ReasoningState.OPENED
        if state in (ReasoningState.OPENED, ReasoningState.REASONING):
            yield from self._reasoning(after_opener=state is ReasoningState.OPENED)

    def _reasoning(self, *, after_opener: bool = True) -> Reading[None]:
        """Drops the line breaks that follow each of its markers."""
        while after_opener and (yield from self._cursor.skip("\n")):
            pass
        yield from self._cursor.until([self._patterns.reasoning_end], self._add_reasoning)
        while (yield from self._cursor.skip("\n")):
            pass

    def _calls(self, header: "Match | None", patterns: CallPatterns) -> Reading[None]:
        """Reads calls that follow each other, and as much of the markup after the last as the model wrote."""
        cursor = self._cursor
        while header is not None:
            cursor.recording = text = [header[0]]
            ended = yield from self._call(header, patterns)
            cursor.recording = None
            if not self._end_call(ended=ended):
                self._add_content("".join(text))
                return
            if self.done:
                return
            header = yield from cursor.match(*patterns.between)
        for atom in patterns.last:
            if not (yield from cursor.match(atom)):
                return

    def _call(self, header: Match, patterns: CallPatterns) -> Reading[bool]:
        assert self._output.reply.calls is not None
        if call_object := self._output.reply.calls.call_object:
            return (yield from self._call_object(call_object))
        if not self._begin_call(header["name"]):
            return False
        if patterns.pairs is None:
            return (yield from read_json(self._cursor, self._add_arguments))
        types_of = partial(self._tools.argument_types, header["name"])
        return (yield from read_pairs(self._cursor, patterns.pairs, types_of, self._add_arguments))

    def _call_object(self, keys: CallObject) -> Reading[bool]:
        """Arguments are streamed if they follow the name, as in the template. Any other order is understood too."""
        name, arguments = "", ["{}"]
        yield from self._cursor.skip("{")
        while member := (yield from self._cursor.match(_MEMBER)):
            value: list[str] = []
            sink = value.append
            if self._name is None and member[1] in (keys.arguments_key, "arguments", "parameters"):
                arguments = value
                if member[2] == "{" and self._begin_call(name):
                    sink = self._add_arguments
            if not (yield from read_json(self._cursor, sink)):
                return False
            if member[1] == keys.name_key and member[2] == '"':
                with suppress(ValueError):
                    name = json.loads("".join(value))
        closed = yield from self._cursor.match(_OBJECT_END)
        if self._name is None and closed and _is_object("".join(arguments)) and self._begin_call(name):
            self._add_arguments("".join(arguments))
        return self._name is not None

    def _declared_calls(self, opener: Match) -> Reading[None]:
        """Calls that only the checkpoint's `response_template` describes are parsed by `transformers` once they end."""
        from transformers.utils.chat_parsing import parse_response

        parts = [opener[0]]
        closer = yield from self._cursor.until(self._patterns.declared_end, parts.append)
        text, calls = "".join(parts) + (closer[0] if closer else ""), []
        with suppress(Exception):  # its content parsers raise many unrelated types
            template = dict(self._output.reply.response_template or {})
            parsed = parse_response(text, template, prefix="", tools=[*self._tools.tools])["tool_calls"]
            functions = [call.get("function", call) for call in parsed]
            calls = [(str(each["name"]), to_json(each["arguments"])) for each in functions]
        if not calls or not all(name in self._tools.functions and _is_object(given) for name, given in calls):
            self._add_content(text)
            return
        for name, arguments in calls[: None if self._output.allows_parallel_calls else 1]:
            self._begin_call(name)
            self._add_arguments(arguments)
            self._end_call(ended=True)

    def _begin_call(self, name: str) -> bool:
        if name not in self._tools.functions:
            return False
        self._nonce = hashlib.shake_128(self._nonce).digest(12)
        self._name, self._id, self._arguments = name, f"call_{self._nonce.hex()}", []
        if self._streamed:
            self._report("", begins=True, ends=False)
        return True

    def _add_arguments(self, text: str) -> None:
        if not self._streamed:
            self._arguments.append(text)
        elif text:
            self._report(text, begins=False, ends=False)

    def _end_call(self, *, ended: bool) -> bool:
        """Returns whether the client has been told of the call."""
        arguments = "".join(self._arguments)
        reported = self._name is not None and (self._streamed or (ended and _is_object(arguments)))
        if reported and ended:
            self._report(arguments, begins=not self._streamed, ends=True)
            self.done = not self._output.allows_parallel_calls
        self.calls += reported
        self._name = None
        return reported

    def _report(self, arguments: str, *, begins: bool, ends: bool) -> None:
        self._parsed.tool_calls.append(ToolCall(self.calls, self._id, self._name or "", arguments, begins, ends))

    def _add_reasoning(self, text: str) -> None:
        self._parsed.reasoning += text

    def _add_content(self, text: str) -> None:
        self._parsed.content += text


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


def _is_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text, parse_int=str, parse_constant=_no_constant), dict)  # `int` has a size limit
    except (ValueError, RecursionError):
        return False
