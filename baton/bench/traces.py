"""Reads traces of real traffic: Azure's CSV of times and lengths, or Mooncake's JSON Lines with shared prefixes."""

import csv
import re
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from baton.bench.workload import BenchRequest
from baton.terminal.files import NOT_UNICODE, has_bad_bytes, name_of, numbered_lines, parse_object
from baton_common.errors import SetupError

_AZURE_COLUMNS = "TIMESTAMP", "ContextTokens", "GeneratedTokens"
_MOONCAKE_FIELDS = "timestamp", "input_length", "output_length"
_MOONCAKE_BLOCK_TOKENS = 512
_SEPARATORS = ",;\t|"
_MAX_TOKENS = 100_000_000


def read_trace(path: Path) -> list[BenchRequest]:
    """The requests in order of arrival. One bad line refuses the file, since skipping it would change the load."""
    lines = [(number, text) for number, text in numbered_lines(path) if text.strip(_SEPARATORS + ' "')]
    parse: Callable[[str], BenchRequest] = _mooncake
    if not (lines and lines[0][1].lstrip().startswith("{")):
        header, separator = _find_header(path, lines)
        parse = partial(_azure, header=_cells(header.lower(), separator), separator=separator)
        first = next(index for index, (_, text) in enumerate(lines) if text == header)
        lines = [(number, text) for number, text in lines[first:] if text != header]
    requests = []
    for number, text in lines:
        try:
            if has_bad_bytes(text):
                raise ValueError(NOT_UNICODE)
            requests.append(parse(text))
        except (ValueError, csv.Error) as error:
            raise SetupError(f"Cannot use line {number} of {name_of(path)}: {error}.") from error
    return sorted(requests, key=lambda request: request.at_s)


def _find_header(path: Path, lines: list[tuple[int, str]]) -> tuple[str, str]:
    """The header line and its separator. A spreadsheet may have put a title above the header."""
    for _, text in lines[:20]:
        for separator in _SEPARATORS:
            if {name.lower() for name in _AZURE_COLUMNS} <= set(_cells(text[:1000].lower(), separator)):
                return text, separator
    cause = (
        f"a trace is CSV with the columns {', '.join(_AZURE_COLUMNS)} and commas, semicolons or tabs between, "
        f"or has on each line one JSON object with {', '.join(_MOONCAKE_FIELDS)}"
    )
    if not lines or any(has_bad_bytes(text) for _, text in lines):
        cause = NOT_UNICODE if lines else "it is empty"
    raise SetupError(f"Cannot use {name_of(path)}: {cause}.")


def _cells(text: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([text], delimiter=separator, skipinitialspace=True))]


def _azure(text: str, header: list[str], separator: str) -> BenchRequest:
    cells = _cells(text, separator)
    if any(cells[len(header) :]):
        raise ValueError(f"it has {len(cells)} values, and the header {len(header)}")
    row = dict(zip(header, cells, strict=False))
    stamp, prompt, output = (row.get(name.lower(), "") for name in _AZURE_COLUMNS)
    try:
        moment = datetime.fromisoformat(stamp)
    except ValueError:
        raise ValueError(f"TIMESTAMP must be like 2023-11-16 18:15:46.68, not {stamp!r:.50}") from None
    at_s = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return BenchRequest(at_s, _length(prompt, "ContextTokens"), _length(output, "GeneratedTokens"))


def _mooncake(text: str) -> BenchRequest:
    row = parse_object(text)
    if missing := [name for name in _MOONCAKE_FIELDS if name not in row]:
        raise ValueError(f"it has no {missing[0]}")
    stamp, blocks = row["timestamp"], row.get("hash_ids") or []
    if type(stamp) not in (int, float) or not abs(stamp) < 2**63:
        raise ValueError(f"timestamp must be a number of milliseconds, not {stamp!r:.50}")
    if not isinstance(blocks, list) or any(type(block) is not int for block in blocks):
        raise ValueError("hash_ids must be a list of whole numbers")
    lengths = _length(row["input_length"], "input_length"), _length(row["output_length"], "output_length")
    return BenchRequest(stamp / 1000, *lengths, tuple(blocks), _MOONCAKE_BLOCK_TOKENS)


def _length(value: Any, name: str) -> int:
    """Parses a token count. "1.000" could mean a thousand, so it is refused. 0 becomes 1, since no server takes 0."""
    if (match := re.fullmatch(r"([0-9]{1,9})([.,]00?)?", str(value))) and int(match[1]) <= _MAX_TOKENS:
        return max(1, int(match[1]))
    raise ValueError(f"{name} must be a count of tokens in plain digits, not {value!r:.50}")
