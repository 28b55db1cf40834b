"""Reads the input of `baton generate`: a prompt on each line, as text or as a JSON object with the API's fields."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from baton import BatonError, Options
from baton.client.answers import final_result, stream_request
from baton.client.api_client import ApiClient
from baton.client.errors import TransientError
from baton.client.options import ClientApiCall, Messages, Prompt, request_for
from baton.terminal.files import NOT_UNICODE, has_bad_bytes, name_of, numbered_lines, parse_object
from baton.terminal.input_line import STREAM_FIELDS, InputLine, LineOutcome, Record
from baton.terminal.openai_batch import batch_lines, is_batch_request
from baton_common.errors import SetupError

_JSON_SUFFIXES = ".jsonl", ".ndjson", ".json"
_TABLE_SUFFIXES = ".csv", ".tsv", ".xlsx", ".xls", ".ods", ".parquet"
_ID_FIELDS = "id", "custom_id"
_RESULT_FIELDS = "text", "finish_reason", "prompt_tokens", "completion_tokens"
_OPTIONS = Options.__optional_keys__
# The API's other names for what a flag sets. A line that has one of them overrides that flag too.
_OTHER_NAMES = {
    "max_tokens": {"max_completion_tokens", "max_new_tokens", "n_predict"},
    "stop": {"stop_sequences"},
    "repetition_penalty": {"repeat_penalty"},
    "json_schema": {"response_format", "structured_outputs", "regex", "grammar", "ebnf"}
    | {"guided_json", "guided_regex", "guided_grammar", "guided_choice"},
}


@dataclass(frozen=True)
class CliChatMessageBuilder:
    as_chat: bool
    system: str | None

    def apply(self, text: str) -> str | Messages:
        if self.system is not None:
            return [{"role": "system", "content": self.system}, {"role": "user", "content": text}]
        return [{"role": "user", "content": text}] if self.as_chat else text


@dataclass
class PromptFileLine(InputLine):
    labels: dict[str, Any]  # copied to the line's result: its number, and its ids if it has any
    prompt: Prompt | Messages = ""
    options: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None

    @property
    def number(self) -> int:
        return cast(int, self.labels["line"])

    @property
    def model(self) -> Any:
        return self.options.get("model")

    def identity(self) -> list[Any]:
        options = {name: value for name, value in self.options.items() if value is not None}
        custom_id = [self.labels["custom_id"]] if "custom_id" in self.labels else []
        return [self.labels.get("id"), self.prompt, options, *custom_id]

    async def ask(self, server: ApiClient, model: str | None) -> LineOutcome:
        """A plain line is streamed, so that no proxy takes it for idle. Other fields may need a whole reply."""
        model = model if self.model is None else self.model
        request = request_for(self.prompt, cast(Options, {name: self.options.get(name) for name in _OPTIONS}))
        others = {name: value for name, value in self.options.items() if name not in _OPTIONS and name != "model"}
        try:
            if others:
                return await self._ask_whole(server, request, {**others, "model": model})
            result = await final_result(stream_request(server, model, request))
        except BatonError as error:
            # The server may have come back with another key or model.
            if isinstance(error, TransientError) or error.status == 401 or (error.status == 404 and self.model is None):
                raise
            return self.failure(str(error), error.code or "")
        return LineOutcome(self.labels | {name: getattr(result, name) for name in _RESULT_FIELDS})

    def failure(self, message: str, code: str) -> LineOutcome:
        return LineOutcome(self.labels | {"error": message}, message)

    async def _ask_whole(self, server: ApiClient, request: ClientApiCall, others: dict[str, Any]) -> LineOutcome:
        body = request.body | others
        if others.keys() & _OTHER_NAMES["max_tokens"] and self.options.get("max_tokens") is None:
            body.pop("max_tokens", None)  # the client's default
        reply = await server.post(request.path, body)
        if reply.error is not None:
            raise reply.error
        return LineOutcome(self.labels | _summary(reply.body), ignored_fields=reply.ignored_fields)


def _summary(reply: dict[str, Any]) -> Record:
    try:
        first, usage = reply["choices"][0], reply["usage"]
        text = first["message"].get("content") if "message" in first else first["text"]
        values = text or "", first["finish_reason"], usage["prompt_tokens"], usage["completion_tokens"]
    except (LookupError, TypeError, AttributeError) as error:
        raise BatonError("The server's reply is not a completion.") from error
    return {**dict(zip(_RESULT_FIELDS, values, strict=True)), "choices": reply["choices"]}


def read_prompts(
    path: Path, prompt_format: CliChatMessageBuilder, options: Options, model: str | None = None
) -> Sequence[InputLine]:
    """A file is in OpenAI's batch format if at least half of its objects are. Only that takes `model`."""
    parsed = _parse_lines(path)
    objects = [fields for fields in parsed.values() if isinstance(fields, dict)]
    if objects and 2 * sum(map(is_batch_request, objects)) >= len(objects):
        return batch_lines(parsed, model)
    lines = [PromptFileLine({"line": number}, options=dict(options)) for number in parsed]
    for line, fields in zip(lines, parsed.values(), strict=True):
        try:
            if isinstance(fields, ValueError):
                raise fields
            _fill(line, fields, prompt_format)
        except ValueError as error:
            line.problem = str(error)
    return lines


def _parse_lines(path: Path) -> dict[int, dict[str, Any] | ValueError]:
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
    parsed = dict[int, dict[str, Any] | ValueError]()
    for number, text in texts:
        try:
            if has_bad_bytes(text):
                raise ValueError(NOT_UNICODE)
            fields = parse_object(text) if is_json else {"prompt": text}
            parsed[number] = {name: value for name, value in fields.items() if value is not None}
        except ValueError as error:
            parsed[number] = error
    return parsed


def _fill(line: PromptFileLine, fields: dict[str, Any], prompt_format: CliChatMessageBuilder) -> None:
    fields = {name: value for name, value in fields.items() if name not in STREAM_FIELDS}
    line.labels |= {name: fields.pop(name) for name in _ID_FIELDS if name in fields}
    if is_batch_request(fields):
        raise ValueError("it is in OpenAI's batch format, and most of the file is not")
    prompt, messages = fields.pop("prompt", None), fields.pop("messages", None)
    if (prompt is None) == (messages is None):
        raise ValueError('it needs either "prompt" or "messages"')
    if messages is not None and not (isinstance(messages, list) and all(isinstance(each, dict) for each in messages)):
        raise ValueError('"messages" must be a list of objects')
    is_ids = isinstance(prompt, list) and all(isinstance(each, int) for each in prompt)
    if not (prompt is None or isinstance(prompt, str) or is_ids):
        raise ValueError('"prompt" must be a text or a list of token ids')
    if {"json_schema", "structured_outputs"} <= fields.keys():
        raise ValueError('it takes either "json_schema" or "structured_outputs"')
    for name in fields:  # the server would ignore a misspelled option, and answer another question
        if name not in _OPTIONS and (near := difflib.get_close_matches(name, _OPTIONS, 1, cutoff=0.9)):
            raise ValueError(f"there is no option {name!r}; did you mean {near[0]!r}?")
    if messages and prompt_format.system is not None and messages[0].get("role") not in ("system", "developer"):
        messages = [{"role": "system", "content": prompt_format.system}, *messages]
    line.prompt = prompt_format.apply(prompt) if isinstance(prompt, str) else prompt or messages or []
    overridden = {name: None for name, others in _OTHER_NAMES.items() if others & fields.keys()}
    line.options |= overridden | fields
