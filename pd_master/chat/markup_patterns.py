"""The regular expressions by which a reply in some format is read. They let a model vary the markup's whitespace."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import regex

from pd_master.chat.cursor import Pattern
from pd_master.chat.reply_format import (
    CALL_ID,
    INDEX,
    NAME,
    NAME_IN_MARKUP,
    CallFormat,
    Pairs,
    ReplyFormat,
    visible_atoms,
)

SPACE = r"\s{0,40}"  # bounded, since it is matched again for each token while it lasts

_HOLES = {NAME: rf"(?P<name>{NAME_IN_MARKUP.pattern})(?=[^\w.-])", CALL_ID: r"[\w.:-]{1,256}", INDEX: r"\d{1,9}"}
# A header names its recipient before or after its channel, and may go on to name the type of the content.
_HARMONY_TYPE = r"[^<]{0,40}(?:<\|constrain\|>[^<]{0,40})?<\|message\|>"
_HARMONY_CHANNEL = r"(?:<\|channel\|>\w{1,20})?"
_HARMONY_CALL = rf"{_HARMONY_CHANNEL} ?to=functions\.{_HOLES[NAME]} ?{_HARMONY_CHANNEL}{_HARMONY_TYPE}"
_HARMONY_CONTENT = r"<\|channel\|>(?:final|commentary)(?! to=functions)" + _HARMONY_TYPE


def loosely(markup: str) -> str:
    """Returns a pattern for markup with any whitespace between its atoms, and none at its ends."""
    return SPACE.join(_HOLES.get(atom) or regex.escape(atom) for atom in visible_atoms(markup))


class PairPatterns:
    def __init__(self, pairs: Pairs, followers: list[str]) -> None:
        self.pairs = pairs
        self.ends = [regex.compile(f"(?={SPACE}{loosely(''.join(visible_atoms(text)[:1]))})") for text in followers]
        key = r"[^\s<>][^\n<>]{0,255}?" if pairs.after_value else r"[^\s=:,(){}]{1,256}"
        typed = {loosely(markup) for kind, markup in pairs.before_value.items() if kind != "string"}
        string = loosely(pairs.before_value["string"])
        before_value = "|".join([*sorted(typed), string if string in typed else f"(?P<string>{string})"])
        before_key = f"(?:{loosely(pairs.separator)})?{SPACE}{loosely(pairs.before_key)}"
        self.key = regex.compile(f"{SPACE}{before_key}(?P<key>{key}){SPACE}(?:{before_value})")
        self.names_types = string not in typed
        # Whitespace at a value's ends is part of it, except for just what the format puts there.
        self.padding = pairs.before_value["string"].removeprefix(pairs.before_value["string"].rstrip())
        padding = pairs.after_value.removesuffix(pairs.after_value.lstrip())
        self.value_end = regex.compile(f"(?:{regex.escape(padding)})?{loosely(pairs.after_value)}")


class CallPatterns:
    """`first` and `between` end where the arguments begin, or the call's object if the format has one."""

    def __init__(self, calls: CallFormat, *, harmony: bool) -> None:
        markup = calls.call_object or calls
        brace = "" if calls.pairs else rf"{SPACE}(?=\{{)"
        self.first = regex.compile(SPACE + (_HARMONY_CALL if harmony else loosely(markup.first)) + brace)
        self.between = [] if markup.between is None else [regex.compile(SPACE + loosely(markup.between) + brace)]
        self.last = [regex.compile(SPACE + loosely(atom)) for atom in visible_atoms(markup.last)]
        self.pairs = PairPatterns(calls.pairs, [calls.last, calls.between or calls.last]) if calls.pairs else None


class MarkupPatterns:
    def __init__(self, reply: ReplyFormat) -> None:
        self.reasoning_start = regex.compile(SPACE + loosely(reply.reasoning.opener))
        self.reasoning_end = regex.compile(loosely(reply.reasoning.closer))
        around_content = [loosely(markup) for markup in reply.content if markup.strip()]
        if reply.is_harmony:
            around_content = [_HARMONY_CONTENT, r"<\|end\|>", r"<\|start\|>assistant"]
        self.around_content = list(map(regex.compile, around_content))
        self.calls = CallPatterns(reply.calls, harmony=reply.is_harmony) if reply.calls else None
        self.declared_start = _declared(reply.declared_calls, "open", SPACE)
        self.declared_end = _declared(reply.declared_calls, "close")


def _declared(field: Mapping[str, Any] | None, end: str, prefix: str = "") -> list[Pattern]:
    """One end of a field in a `response_template`, which is a pattern, a text or a list of texts."""
    texts = (field or {}).get(end) or []
    patterns = list(map(regex.escape, [texts] if isinstance(texts, str) else texts))
    patterns += filter(None, [(field or {}).get(f"{end}_pattern")])
    return [regex.compile(f"{prefix}(?:{pattern})", regex.DOTALL) for pattern in patterns]


patterns_of = cache(MarkupPatterns)
