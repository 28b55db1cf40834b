"""The model's chat template, and what it does with tools. That is found out by trying it."""

import inspect
import json
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from baton_common.errors import SetupError, first_line
from pd_master.chat import reasoning_parser
from pd_master.chat.control_tokens import ControlTokens, is_markup
from pd_master.chat.tools import HERMES, LLAMA_3, ToolCallFormat
from pd_master.errors import RequestError, invalid

Turn = dict[str, Any]

_PROBE = "baton_probe"
_USER: Turn = {"role": "user", "content": "Hi"}
_SYSTEM: Turn = {"role": "system", "content": _PROBE}
_TALKING = [_USER, {"role": "assistant", "content": "Hi"}, _USER]
_TOOL = {"type": "function", "function": {"name": _PROBE, "description": "", "parameters": {"properties": {}}}}
_CALL = {"id": "call00000", "type": "function", "function": {"name": _PROBE, "arguments": {"a": 1}}}
_CALLING = [
    _USER,
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": "call00000", "content": "probe_result"},
]
_MARKERS = {
    reasoning_parser.OPENER,
    reasoning_parser.CLOSER,
    HERMES.opener,
    HERMES.closer,
    "<tool_response>",
    "</tool_response>",
}


class ChatTemplate:
    def __init__(self, pretrained: Any, override: str | None) -> None:
        self._pretrained = pretrained
        if override is not None:
            pretrained.chat_template = _read_template(override)
        self._reserved = {*inspect.signature(pretrained.apply_chat_template).parameters, "messages", "self"}

        self._needs_parts = False  # some that take pictures would drop a plain string
        asked = {"role": "user", "content": _PROBE}
        self._needs_parts = _PROBE not in self._try([asked]) and _PROBE in self._try([_in_parts(asked)])
        self.invites_reasoning = reasoning_parser.OPENER in str(pretrained.chat_template)
        self.shows_system = _PROBE in self._try([_SYSTEM, _USER])
        calling = self._try(_CALLING)
        written = _format_in(calling)
        # How the template writes earlier calls and their results, if it does so in a way that Baton can read.
        self.call_format: ToolCallFormat | None = written if "probe_result" in calling else None
        # A template with a format of its own would ask the model for calls that Baton cannot read.
        unreadable = _PROBE in calling and written is None
        self.shows_tools = _PROBE in self._try([_USER], tools=[_TOOL]) and not unreadable
        self.control_tokens = self._find_control_tokens(calling)

    def check_arguments(self, arguments: dict[str, Any]) -> None:
        if reserved := sorted(self._reserved & arguments.keys()):
            raise invalid("chat_template_kwargs", f"{reserved[0]} is not a variable that a request can set")

    def render(self, turns: list[Turn], field: str, /, **arguments: Any) -> str:
        if not self._pretrained.chat_template:
            raise invalid(field, "this model has no chat template; use /v1/completions, or start with --chat-template")
        if self._needs_parts:
            turns = list(map(_in_parts, turns))
        try:
            return str(self._pretrained.apply_chat_template(turns, tokenize=False, **arguments))
        except Exception as error:  # a template is a program, and may fail in any way
            raise invalid(field, f"the model's chat template refused them: {first_line(error):.500}") from error

    def _find_control_tokens(self, calling: str) -> ControlTokens:
        """The special tokens, and the added ones that the template or Baton writes: not all of those are special."""
        talking = "".join(self._try(turns, add_generation_prompt=False) for turns in (_TALKING, [_SYSTEM, *_TALKING]))
        written = "".join([str(self._pretrained.chat_template), talking, calling, *_MARKERS])
        tokens = {
            token.content
            for token in self._pretrained.added_tokens_decoder.values()
            if token.special or (is_markup(token.content) and token.content in written)
        }
        delimiters = {token for token in tokens - _MARKERS if token in talking} | {self._pretrained.eos_token}
        return ControlTokens(tokens, delimiters)

    def _try(self, turns: list[Turn], **arguments: Any) -> str:
        try:
            return self.render(turns, "messages", **{"add_generation_prompt": True, **arguments})
        except RequestError as error:
            if isinstance(error.__cause__, TemplateSyntaxError):
                raise SetupError(f"The chat template is broken: {first_line(error.__cause__)}.") from error
            return ""


def _in_parts(turn: Turn) -> Turn:
    content = turn["content"]
    return {**turn, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else turn


def _format_in(text: str) -> ToolCallFormat | None:
    squeezed = "".join(text.split())
    for call_format in (HERMES, LLAMA_3):
        if "".join(call_format.write(_PROBE, {"a": 1}).split()) in squeezed:
            return call_format
    return None


def _read_template(flag: str) -> str:
    if "{{" in flag or "{%" in flag:
        return flag
    try:
        data = Path(flag).expanduser().read_bytes()
        text = data.decode(json.detect_encoding(data))
    except (OSError, ValueError) as error:
        raise SetupError(f"Cannot read --chat-template {flag}: {first_line(error)}.") from error
    if "messages" not in text:
        raise SetupError(f"--chat-template {flag} is not a chat template: it never mentions the messages.")
    return text
