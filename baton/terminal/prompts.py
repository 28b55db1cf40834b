"""Reads the input of `baton generate`: a prompt on each line, as text or as a JSON object with its own options."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from baton import Options
from baton.client.options import Messages, Prompt, request_for
from baton.terminal.files import NOT_UNICODE, has_bad_bytes, name_of, numbered_lines, parse_object
from baton_common.errors import SetupError

_JSON_SUFFIXES = ".jsonl", ".ndjson", ".json"
_TABLE_SUFFIXES = ".csv", ".tsv", ".xlsx", ".xls", ".ods", ".parquet"


@dataclass(frozen=True)
class CliChatMessageBuilder:
    as_chat: bool
    system: str | None

    def apply(self, text: str) -> str | Messages:
        if self.system is not None:
            return [{"role": "system", "content": self.system}, {"role": "user", "content": text}]
        return [{"role": "user", "content": text}] if self.as_chat else text


@dataclass
class PromptFileLine:
    labels: dict[str, Any]  # copied to the line's result: its number, and its id if it has one
    prompt: Prompt | Messages = ""
    options: Options = field(default_factory=lambda: Options())
    problem: str | None = None

    @property
    def number(self) -> int:
        return cast(int, self.labels["line"])


def read_prompts(path: Path, prompt_format: CliChatMessageBuilder, options: Options) -> list[PromptFileLine]:
    """Without a JSON suffix, a file is still taken as JSON Lines if its first line, or most lines, look like it."""
    if path.suffix.lower() in _TABLE_SUFFIXES:  # its header, quotes and other columns would pass for prompts
        raise SetupError(f"Cannot read {path}: it is a table. Save it as JSON Lines, or as text with a prompt a line.")
    texts = list(numbered_lines(path))
    if not texts:
        raise SetupError(f"There is no prompt in {name_of(path)}.")
    first = "".join(texts[0][1].split())
    objects = [re.match(r'\s*{\s*"', text) is not None for _, text in texts]
    is_json = path.suffix.lower() in _JSON_SUFFIXES or objects[0] or 2 * sum(objects) > len(objects)
    if is_json and (first in ("{", "[") or first.startswith("[{")):
        raise SetupError(f"Cannot read {name_of(path)}: JSON Lines has one whole object on each line, and no array.")
    lines = [PromptFileLine({"line": number}, options=options) for number, _ in texts]
    for line, (_, text) in zip(lines, texts, strict=True):
        try:
            if has_bad_bytes(text):
                raise ValueError(NOT_UNICODE)
            _fill(line, parse_object(text) if is_json else {"prompt": text}, prompt_format)
        except (ValueError, TypeError) as error:
            line.problem = str(error)
    return lines


def _fill(line: PromptFileLine, fields: dict[str, Any], prompt_format: CliChatMessageBuilder) -> None:
    fields = {name: value for name, value in fields.items() if value is not None}
    if "id" in fields:
        line.labels["id"] = fields.pop("id")
    prompt, messages = fields.pop("prompt", None), fields.pop("messages", None)
    if (prompt is None) == (messages is None):
        raise ValueError('it needs either "prompt" or "messages"')
    if messages is not None and not (isinstance(messages, list) and all(isinstance(each, dict) for each in messages)):
        raise ValueError('"messages" must be a list of objects')
    is_ids = isinstance(prompt, list) and all(isinstance(each, int) for each in prompt)
    if not (prompt is None or isinstance(prompt, str) or is_ids):
        raise ValueError('"prompt" must be a text or a list of token ids')
    if messages and prompt_format.system is not None and messages[0].get("role") not in ("system", "developer"):
        messages = [{"role": "system", "content": prompt_format.system}, *messages]
    line.prompt = prompt_format.apply(prompt) if isinstance(prompt, str) else prompt or messages or []
    line.options = cast(Options, {**line.options, **fields})
    request_for(line.prompt, line.options)  # raises on an unknown option
