"""Reads a call's arguments in each way that models write them, and passes them on as JSON while they are written.

Each reader returns whether its text came to a proper end. JSON is passed on as it is, since parsing a number and
writing it again can change it.
"""

import ast
import json
from collections.abc import Callable, Set
from contextlib import suppress
from functools import cache
from typing import Any

import regex
from pydantic_core import from_json

from pd_master.chat.cursor import Cursor, Pattern, Reading, Sink
from pd_master.chat.json_values import JSON_TYPES, escaped, json_type, to_json
from pd_master.chat.markup_patterns import SPACE, PairPatterns

_SCALAR = regex.compile(r"[\w.+-]{1,400}(?=[\s,}\]])")
_STRUCTURE = [regex.compile(r'["{}\[\]]')]
_IN_STRING = [regex.compile(r'\\.|"', regex.DOTALL)]
_CDATA_END = [regex.compile(r"\]\]>")]
_WORDS = {"True": "true", "False": "false", "None": "null", "true": "true", "false": "false", "null": "null"}
_NUMBER = regex.compile(r"-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][+-]?\d+)?")
_PUNCTUATION = {",": ", ", ":": ": ", "(": "[", ")": "]"}
_MAX_PYTHON_LITERAL = 1 << 16


def read_json(cursor: Cursor, sink: Sink) -> Reading[bool]:
    """Finds a value's end by its brackets, and checks nothing else."""
    if found := (yield from cursor.match(_SCALAR)):
        sink(found[0])
        return True
    depth, in_string = 0, False
    while found := (yield from cursor.until(_IN_STRING if in_string else _STRUCTURE, sink)):
        sink(found[0])
        in_string ^= found[0] == '"'
        depth += (found[0] in "{[") - (found[0] in "]}")
        if depth <= 0 and not in_string:
            return True
    return False


def read_pairs(
    cursor: Cursor, patterns: PairPatterns, types_of: Callable[[str], Set[str] | None], sink: Sink
) -> Reading[bool]:
    """`types_of` gives the JSON types that an argument may have, or None if a grammar has it written as JSON."""
    sink("{")
    comma = ""
    while found := (yield from cursor.match(patterns.key)):
        sink(f"{comma}{to_json(found['key'])}: ")
        comma, types = ", ", types_of(found["key"])
        if not patterns.pairs.after_value:
            ended = yield from _read_literal(cursor, patterns.pairs.quote, sink)
        else:
            if patterns.names_types and types is not None:
                types = {"string"} if found["string"] else set(JSON_TYPES) - {"string"}
            ended = yield from _read_tagged_value(cursor, patterns, types, sink)
        if not ended:
            return False
    if not (yield from cursor.match(*patterns.ends)):  # the reply may have been cut short between two arguments
        return False
    sink("}")
    return True


def _read_tagged_value(cursor: Cursor, patterns: PairPatterns, types: Set[str] | None, sink: Sink) -> Reading[bool]:
    """Between tags a string has no quotes, so only the schema tells `1` from `"1"`."""
    yield from cursor.skip(patterns.padding)
    held: list[str] = []
    is_string = types == {"string"}
    take: Sink = (lambda text: sink(escaped(text))) if is_string else held.append
    sink('"' * is_string)
    if patterns.pairs.cdata and (yield from cursor.skip("<![CDATA[")):
        yield from cursor.until(_CDATA_END, take)
    if not (yield from cursor.until([patterns.value_end], take)):
        return False
    sink('"' if is_string else _typed("".join(held), types))
    return True


def _typed(text: str, types: Set[str] | None) -> str:
    """Templates write what is not a string as JSON, or as Python prints it. What fits no other type stays a string."""
    value: Any = text
    as_json = text.strip()
    try:
        value = from_json(text, allow_inf_nan=False)
    except ValueError:
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            literal = ast.literal_eval(as_json if len(text) <= _MAX_PYTHON_LITERAL else "")
            value, as_json = literal, json.dumps(literal, ensure_ascii=False, allow_nan=False)
    kind = json_type(value)
    fits = types is None or (kind != "string" and (kind in types or "string" not in types))
    return as_json if fits else to_json(text)


def _read_literal(cursor: Cursor, quote: str, sink: Sink) -> Reading[bool]:
    """Reads one value in Python's syntax, or in Gemma's, whose keys are bare and whose quote is a token."""
    depth = 0
    while found := (yield from cursor.match(_literal_token(quote))):
        if found["quote"]:
            if not (yield from _read_string(cursor, found["quote"], sink, nested=depth > 0)):
                return False
        elif word := found["word"]:
            is_text = found["key"] is not None or not (word in _WORDS or _NUMBER.fullmatch(word))
            sink(to_json(word) if is_text else _WORDS.get(word, word))
        else:
            sink(_PUNCTUATION.get(found["mark"], found["mark"]))
            depth += (found["mark"] in "{[(") - (found["mark"] in ")]}")
        if depth <= 0:
            return True
    return False


def _read_string(cursor: Cursor, quote: str, sink: Sink, *, nested: bool) -> Reading[bool]:
    sink('"')
    while found := (yield from cursor.until(_string_marks(quote, nested), lambda text: sink(escaped(text)))):
        if found[0] == quote:
            sink('"')
            return True
        letter = found[0][1]
        sink(found[0] if letter in 'bfnrtu"\\/' else "'" if letter == "'" else escaped(found[0]))
    return False


@cache
def _literal_token(quote: str) -> Pattern:
    word = r"""(?P<word>[^\s{}\[\](),:"'<]{1,400}+)(?:(?P<key>(?=:))|(?=[^:]))"""
    return regex.compile(
        rf"""{SPACE}(?:(?P<quote>{regex.escape(quote or '"')}|["'])|(?P<mark>[{{}}\[\](),:])|{word})"""
    )


@cache
def _string_marks(quote: str, nested: bool) -> list[Pattern]:
    """Some templates escape nothing, so a plain quote ends a string only before something that can follow a value."""
    if len(quote) > 1:
        return [regex.compile(regex.escape(quote))]
    follower = r"[,:)\]}]" if nested else rf"[)}}]|,{SPACE}[^\s=:,(){{}}]{{1,256}}{SPACE}[=:]"
    return [regex.compile(r"\\.", regex.DOTALL), regex.compile(rf"{quote}(?={SPACE}(?:{follower}))")]
