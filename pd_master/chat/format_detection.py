"""Finds the format of a model's replies, by having its chat template write some and comparing them.

Each probe is an assistant's turn that holds words which no markup has. What lies between those words is markup, and
where two probes agree tells one piece of markup from the next. Texts are compared by whole atoms, since `</parameter>`
and `</function>` begin alike. A format for calls counts only if the parser can read back what the template wrote.
"""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import regex

from pd_master.chat.markup_patterns import loosely
from pd_master.chat.output_format import OutputFormat, ReasoningState
from pd_master.chat.probes import CALL_IDS, CONTENT, FUNCTIONS, QUESTION, REASONING, TOOLS, USER, Turn, assistant
from pd_master.chat.reply_format import (
    CALL_ID,
    INDEX,
    NAME,
    THINK,
    CallFormat,
    Pairs,
    ReplyFormat,
    Section,
    atoms,
    visible_atoms,
)
from pd_master.chat.reply_parser import ReplyParser
from pd_master.chat.tools import ToolSet

_KEY, _OTHER_KEY, _NUMBER = "probe_key", "probe_other", 73519
_VALUES = {
    "string": "probe_value",
    "number": _NUMBER,
    "boolean": True,
    "null": None,
    "array": [_NUMBER],
    "object": {"x": _NUMBER},
}
_VALUE_START = regex.compile(rf"probe_value|\[?{_NUMBER}|\{{|\b(?:[Tt]rue|null|None)\b(?!\")")
_JSON_ARGUMENTS = regex.compile(rf'\{{\s*"{_KEY}"\s*:\s*{_NUMBER}\s*\}}')
_HARD_ARGUMENTS = {_KEY: "a b, é", _OTHER_KEY: {"x": [1.5, True, "y"]}}
# Some templates never write reasoning back, and only mention its markers.
_KNOWN_REASONING = THINK, Section("[THINK]", "[/THINK]")


class Detected(NamedTuple):
    reply: ReplyFormat
    reasons: bool  # whether the template knows of reasoning


def detect_format(
    render: Callable[..., str], source: str, stops: Iterable[str], response_template: Mapping[str, Any] | None
) -> Detected:
    """`render` returns "" if the template fails. `stops` are the tokens that end a reply, and so are not part of it."""
    probes = _Probes(render, list(stops))
    reasoning = _declared_reasoning(response_template) or probes.reasoning()
    reasoning = reasoning or next((known for known in _KNOWN_REASONING if known.opener in source), None)
    reply = ReplyFormat(reasoning or THINK, probes.content(reasoning or THINK), None, response_template)
    calls = probes.calls(reply)
    if calls is not None and not probes.reads_back(replace(reply, calls=calls, response_template=None)):
        calls = None
    return Detected(replace(reply, calls=calls), reasoning is not None)


def _declared_reasoning(response_template: Mapping[str, Any] | None) -> Section | None:
    fields = (response_template or {}).get("fields", {})
    for name in ("reasoning_content", "reasoning", "thinking"):
        match fields.get(name):
            case {"open": str(opener) | [str(opener), *_], "close": str(closer) | [str(closer), *_]}:
                return Section(opener, closer)
    return None


class _Probes:
    def __init__(self, render: Callable[..., str], stops: list[str]) -> None:
        self._render = render
        self._stops = stops
        switches = [{}, *({"enable_thinking": on, "thinking": on} for on in (True, False))]
        prompts = [self._after_question([USER], add_generation_prompt=True, **switch) for switch in switches]
        replies = [assistant(CONTENT), assistant(CONTENT, REASONING), assistant(calls=[{}])]
        texts = [self._after_question([USER, turn]) for turn in replies]
        texts.append(self._after_question([USER, assistant(CONTENT), {"role": "user", "content": "?"}]))
        start = _common_start(filter(None, [prompts[0], *texts]))
        # A switch may also change the user's turn, and then says nothing of where the assistant's begins.
        self._turn_start = _common_start([start, *(prompt for prompt in prompts if _common_start([start, prompt]))])
        self._thinking_prompt = prompts[1].removeprefix(self._turn_start)

    def reasoning(self) -> Section | None:
        replies = map(self._reply, [assistant(CONTENT, REASONING), assistant("", REASONING, [{}])])
        if not (written := [text for text in replies if REASONING in text]):
            return None
        opener = written[0].partition(REASONING)[0]
        afters = [regex.split(f"{CONTENT}|{FUNCTIONS[0]}", text.partition(REASONING)[2])[0] for text in written]
        content_opener = self._reply(assistant(CONTENT)).partition(CONTENT)[0]
        if content_opener.strip() and afters[0].removesuffix(content_opener).strip() not in ("", afters[0].strip()):
            closer = afters[0].removesuffix(content_opener)
        else:
            closer = _common_start(afters) if len(afters) > 1 else "".join(visible_atoms(afters[0])[:1])
        closer = closer.strip()
        if not opener.strip():  # it is in every reply, or only in the prompt
            matching = "<" + closer[2:] if closer.startswith("</") else ""
            opener = matching or self._thinking_prompt.strip() or "".join(visible_atoms(self._turn_start)[-1:])
        return Section(opener.lstrip("\n"), closer) if closer and opener.strip() else None

    def content(self, reasoning: Section) -> Section:
        opener, found, closer = self._reply(assistant(CONTENT)).partition(CONTENT)
        opener = _without_start(opener, reasoning) if found else ""
        return Section(opener.lstrip("\n") if opener.strip() else "", closer.strip())

    def calls(self, reply: ReplyFormat) -> CallFormat | None:
        def written(*arguments: Mapping[str, Any]) -> str:
            text = _without_start(self._reply(assistant(calls=arguments)), [*reply.reasoning, "".join(reply.content)])
            return _with_holes(text.lstrip("\n") if reply.content.opener else text.lstrip())

        one, two = written({_KEY: _NUMBER}), written({_KEY: _NUMBER}, {_KEY: _NUMBER})
        pairs, arguments = None, _JSON_ARGUMENTS
        if not arguments.search(one):
            if (pairs := _pairs(written)) is None:
                return None
            pair = f"{pairs.before_key}{_KEY}{pairs.before_value['number']}{_NUMBER}{pairs.after_value}"
            arguments = regex.compile(regex.escape(pair))
        match arguments.split(one), arguments.split(two):
            case [first, last], [_, between, _] if NAME in first:
                return CallFormat(first, between, last, pairs)
            case [first, last], _ if NAME in first:
                return CallFormat(first, None, last, pairs)
        return None

    def reads_back(self, reply: ReplyFormat) -> bool:
        output = OutputFormat(reply, ToolSet(TOOLS), ReasoningState.ANSWERING)
        text = self._reply(assistant(calls=[_HARD_ARGUMENTS]))
        text = _without_start(text, [*reply.reasoning, "".join(reply.content)])
        calls = ReplyParser(output, streamed=False).add(text, last=True).tool_calls
        return [(call.name, json.loads(call.arguments)) for call in calls] == [(FUNCTIONS[0], _HARD_ARGUMENTS)]

    def _reply(self, turn: Turn) -> str:
        """Returns the turn as the model would write it: from the start of the assistant's turn up to a stop token."""
        text = self._after_question([USER, turn]).removeprefix(self._turn_start)
        last_word = max(text.rfind(word) for word in (CONTENT, _KEY, *FUNCTIONS))
        ends = [at for stop in self._stops if (at := text.find(stop, max(last_word, 0))) >= 0]
        return text[: min(ends, default=None)]

    def _after_question(self, turns: list[Turn], **arguments: Any) -> str:
        _, found, rest = self._render(turns, tools=TOOLS, **arguments).rpartition(QUESTION)
        return rest if found else ""


def _pairs(written: Callable[..., str]) -> Pairs | None:
    before_value = {}
    for kind, value in _VALUES.items():
        after_key = written({_KEY: value}).partition(_KEY)[2]
        if found := _VALUE_START.search(after_key):
            before_value[kind] = after_key[: found.start()]
    text = written({_KEY: _NUMBER, _OTHER_KEY: _NUMBER})
    found = regex.fullmatch(rf"(?s)(.*?){_KEY}.*?{_NUMBER}(.*?){_OTHER_KEY}.*?{_NUMBER}(.*)", text)
    if found is None or not {"string", "number", "object"} <= before_value.keys():
        return None
    head, gap, tail = found.groups()  # the gap is `after_value`, `separator` and `before_key`
    before_key = _common_end([head, gap])
    gap = gap.removesuffix(before_key)
    after_value, quote = _common_start([gap, tail]), ""
    if not after_value:
        quote, before_value["string"] = (
            before_value["string"].removeprefix(before_value["number"]),
            before_value["number"],
        )
    cdata = "<![CDATA[" in written({_KEY: "<\n"})
    return Pairs(before_key, before_value, after_value, gap.removeprefix(after_value), quote, cdata)


def _with_holes(text: str) -> str:
    for words, hole in ((CALL_IDS, CALL_ID), (FUNCTIONS, NAME)):
        text = regex.sub("|".join(words), hole, text)
    return str(regex.sub(r'(?<=[":])[012](?="|<)', INDEX, text))


def _without_start(text: str, markups: Iterable[str]) -> str:
    """Takes each markup in turn off the text's start, if it is there."""
    for markup in filter(str.strip, markups):
        text = regex.sub(rf"^\s*{loosely(markup)}", "", text)
    return text


def _common_start(texts: Iterable[str]) -> str:
    return "".join(_shared([_characters_or_atoms(text) for text in texts]))


def _common_end(texts: Iterable[str]) -> str:
    return "".join(reversed(_shared([_characters_or_atoms(text)[::-1] for text in texts])))


def _characters_or_atoms(text: str) -> list[str]:
    return [piece for atom in atoms(text) for piece in (atom if atom.isspace() else [atom])]


def _shared(lists: Sequence[list[str]]) -> list[str]:
    shared = []
    for first, *others in zip(*lists, strict=False):
        if any(other != first for other in others):
            break
        shared.append(first)
    return shared
