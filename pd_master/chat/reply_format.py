"""How a model writes its reply: the markup around its reasoning, its content and its tool calls.

This is only a description, in the model's own text. `format_detection` makes it from the chat template,
`reply_parser` reads a reply by it, and `reply_grammar` enforces it.

Markup around calls has holes for what varies. For Qwen3-Coder, `CallFormat.first` is `<tool_call>\\n<function=NAME>`,
and each argument is a pair: `\\n<parameter=` key `>\\n` value `\\n</parameter>`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import regex

from pd_master.chat.json_values import JSON_TYPES, escaped, to_json

# The holes: a function's name, a call's id, and its number. They are characters of a private-use area.
NAME, CALL_ID, INDEX = "\ue000", "\ue001", "\ue002"
HOLES = regex.compile(f"([{NAME}{CALL_ID}{INDEX}])")
NAME_IN_MARKUP = regex.compile(r"[\w.-]{1,256}")

_ATOMS = regex.compile(rf"<[^<>{NAME}]*>|\[/?[A-Z_ ]+\]|\w+|\s+|.", regex.DOTALL)


def atoms(markup: str) -> list[str]:
    """Splits markup into tags, words, runs of whitespace and single characters."""
    return list(_ATOMS.findall(markup))


def visible_atoms(markup: str) -> list[str]:
    return [atom for atom in atoms(markup) if not atom.isspace()]


class Section(NamedTuple):
    opener: str = ""
    closer: str = ""


@dataclass(frozen=True)
class Pairs:
    """Arguments that are written one by one, and not as a JSON object."""

    before_key: str
    before_value: Mapping[str, str]  # by the value's JSON type, which some formats name
    after_value: str  # empty where values are literals, as in Python, which show their own end
    separator: str = ""
    quote: str = ""  # around a literal string
    cdata: bool = False  # whether a string may be in XML's CDATA section


class CallObject(NamedTuple):
    """A format in which each call is one JSON object with the name in it. The markup is what lies outside those."""

    name_key: str
    arguments_key: str
    first: str
    between: str | None
    last: str


@dataclass(frozen=True)
class CallFormat:
    first: str  # up to the first call's arguments
    between: str | None  # from one call's arguments to the next one's, or None if a reply has at most one call
    last: str  # after the last call's arguments
    pairs: Pairs | None = None  # None if the arguments are a JSON object

    @cached_property
    def call_object(self) -> CallObject | None:
        found = regex.fullmatch(rf'(?s)(.*)\{{[^{{}}]*"(\w+)":\s*"{NAME}"[^{{}}]*"(\w+)":\s*', self.first)
        if found is None or self.pairs is not None:
            return None
        between = self.between and self.between.partition("}")[2].rpartition("{")[0]
        return CallObject(found[2], found[3], found[1], between, self.last.partition("}")[2])

    @property
    def is_bare(self) -> bool:
        """Whether no marker announces a call, which can therefore only be the whole of a reply."""
        opener = self.call_object.first if self.call_object else self.first.partition(NAME)[0]
        return not opener.strip()

    @property
    def is_writable(self) -> bool:
        return self.pairs is None or not self.pairs.after_value

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        """Writes calls, given as names and arguments, for a template that cannot."""
        text = ""
        for number, (name, arguments) in enumerate(calls):
            markup = (self.between or self.last + self.first) if number else self.first
            holes = {NAME: escaped(name), CALL_ID: f"{number:09}", INDEX: str(number)}
            text += markup.translate(str.maketrans(holes))
            if self.pairs is None or not isinstance(arguments, dict):
                text += to_json(arguments)
            else:
                equals = self.pairs.before_value["number"]
                text += self.pairs.separator.join(key + equals + to_json(value) for key, value in arguments.items())
        return text and text + self.last.replace(CALL_ID, "0" * 9)


THINK = Section("<think>", "</think>")
_OBJECT = f'{{"name": "{NAME}", "arguments": '
# Baton's own format, for a template that knows no tools.
HERMES = CallFormat(f"<tool_call>\n{_OBJECT}", f"}}\n</tool_call>\n<tool_call>\n{_OBJECT}", "}\n</tool_call>")
_KIMI = f"<|tool_call_begin|>functions.{NAME}:{INDEX}<|tool_call_argument_begin|>"
_R1_BEGIN, _R1_END, _R1_SEPARATOR = (f"<\uff5ctool▁{word}\uff5c>" for word in ("call▁begin", "call▁end", "sep"))
_R1_CALLS, _R1_CALLS_END = (token.replace("call", "calls") for token in (_R1_BEGIN, _R1_END))
_R1 = f"{_R1_BEGIN}function{_R1_SEPARATOR}{NAME}\n```json\n"
# Some templates of LFM2, Kimi, Granite and DeepSeek-R1 write no calls, or none that `transformers` can render. A token
# of theirs tells the format.
FORMATS_BY_TOKEN = {
    "<|tool_call_start|>": CallFormat(
        f"<|tool_call_start|>[{NAME}(",
        f"), {NAME}(",
        ")]<|tool_call_end|>",
        Pairs("", dict.fromkeys(JSON_TYPES, "="), "", ", ", '"'),
    ),
    "<|tool_calls_section_begin|>": CallFormat(
        f"<|tool_calls_section_begin|>{_KIMI}",
        f"<|tool_call_end|>{_KIMI}",
        "<|tool_call_end|><|tool_calls_section_end|>",
    ),
    "<|tool_call|>": CallFormat(f"<|tool_call|>[{_OBJECT}", f"}}, {_OBJECT}", "}]"),
    _R1_CALLS: CallFormat(_R1_CALLS + _R1, f"\n```{_R1_END}\n{_R1}", f"\n```{_R1_END}{_R1_CALLS_END}"),
}


@dataclass(frozen=True, eq=False)
class ReplyFormat:
    reasoning: Section = THINK
    content: Section = field(default_factory=Section)
    calls: CallFormat | None = None
    response_template: Mapping[str, Any] | None = None  # the checkpoint's, in the format of `transformers`

    @property
    def is_harmony(self) -> bool:
        """gpt-oss's format, in which the model writes more kinds of header than its template does."""
        return self.content.opener == "<|channel|>final<|message|>"

    @property
    def section_markup(self) -> str:
        return " ".join([*self.reasoning, *self.content, "<|constrain|>" * self.is_harmony])

    @property
    def call_markup(self) -> str:
        texts = [str(self.declared_calls or "").replace("\\", "")]
        if calls := self.calls:
            texts += [calls.first, calls.between or "", calls.last]
            if pairs := calls.pairs:
                texts += [pairs.before_key, *pairs.before_value.values(), pairs.after_value, pairs.quote]
        return " ".join(texts)

    @property
    def declared_calls(self) -> Mapping[str, Any] | None:
        declared: Mapping[str, Any] | None = (self.response_template or {}).get("fields", {}).get("tool_calls")
        return declared
