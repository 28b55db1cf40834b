"""Reads text files as editors save them: UTF-8, -16 or -32, with or without a byte-order mark, any line ends."""

import io
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO, cast

from baton_common.errors import SetupError

NOT_UNICODE = "it is not UTF-8 or UTF-16 text; save the file as UTF-8"

_UNDECODED = re.compile("[\x00\udc80-\udcff]")


def read_text(path: Path) -> str:
    text = _decode(path)
    if has_bad_bytes(text):
        raise SetupError(f"Cannot read {name_of(path)}: {NOT_UNICODE}.")
    return text


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers. The caller checks each with `has_bad_bytes`."""
    lines = (line.removeprefix("\N{BYTE ORDER MARK}") for line in _decode(path).split("\n"))  # left by `cat`
    return ((number, line) for number, line in enumerate(lines, 1) if line.strip())


def has_bad_bytes(text: str) -> bool:
    return _UNDECODED.search(text) is not None


def name_of(path: Path) -> str:
    return "standard input" if str(path) == "-" else str(path)


def parse_object(text: str) -> dict[str, Any]:
    """Parses a JSON object. Raises a `ValueError` whose message tells the user what is wrong with the text."""
    try:
        content = json.loads(text, parse_constant=_refuse)
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, " if error.lineno > 1 else ""
        raise ValueError(f"it is not JSON ({error.msg.removesuffix(' at')} at {where}column {error.colno})") from error
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error
    if not isinstance(content, dict):
        raise ValueError("it is not a JSON object")
    return content


def json_object(file_or_text: str, flag: str) -> dict[str, Any]:
    text = file_or_text if file_or_text.lstrip().startswith("{") else read_text(Path(file_or_text))
    try:
        return parse_object(text)
    except ValueError as error:
        raise SetupError(f"Cannot use {flag}: {error}.") from error


def _refuse(constant: str) -> None:
    raise ValueError(f"it is not JSON, which has no {constant}")


def decoding(source: io.BufferedReader) -> TextIO:
    """Detects the encoding. Undecodable bytes become surrogates, which `has_bad_bytes` finds."""
    return io.TextIOWrapper(source, json.detect_encoding(source.peek(4)), "surrogateescape")


def standard_input() -> io.BufferedReader:
    return cast(io.BufferedReader, sys.stdin.buffer)


def _decode(path: Path) -> str:
    try:
        with decoding(standard_input() if str(path) == "-" else path.expanduser().open("rb")) as file:
            if "\0" not in (text := file.read()):  # a NUL means that the whole file has another encoding
                return text
    except OSError as error:
        raise SetupError(f"Cannot read {name_of(path)}: {error.strerror}.") from error
    except UnicodeError:
        pass
    raise SetupError(f"Cannot read {name_of(path)}: {NOT_UNICODE}.")
