"""The model's chat template. What it does with tools and system messages is found out by rendering probes."""

import inspect
import json
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from baton_common.errors import SetupError, first_line
from pd_master.chat.control_tokens import ControlTokens, is_markup
from pd_master.chat.reasoning_parser import THINK_END, THINK_START
from pd_master.chat.tools import HERMES, LLAMA_3, ToolCallFormat
from pd_master.errors import RequestError, invalid

Turn = dict[str, Any]

_PROBE = "baton_probe"
_USER: Turn = {"role": "user", "content": "Hi"}
_SYSTEM: Turn = {"role": "system", "content": _PROBE}
_PLAIN_CHAT = [_USER, {"role": "assistant", "content": "Hi"}, _USER]
_TOOL = {"type": "function", "function": {"name": _PROBE, "description": "", "parameters": {"properties": {}}}}
_CALL = {"id": "call00000", "type": "function", "function": {"name": _PROBE, "arguments": {"a": 1}}}
_TOOL_CHAT = [
    _USER,
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": "call00000", "content": "probe_result"},
]
_MARKERS = {THINK_START, THINK_END, HERMES.opener, HERMES.closer, "<tool_response>", "</tool_response>"}


class ChatTemplate:
    def __init__(self, pretrained: Any, override: str | None) -> None:
        self._pretrained = pretrained
        if override is not None:
            pretrained.chat_template = _read_template(override)
        self._reserved = {*inspect.signature(pretrained.apply_chat_template).parameters, "messages", "self"}

        self._needs_parts = False  # some multimodal templates drop content that is a plain string
        probe = {"role": "user", "content": _PROBE}
        self._needs_parts = _PROBE not in self._try_render([probe]) and _PROBE in self._try_render([_in_parts(probe)])
        self.supports_reasoning = THINK_START in str(pretrained.chat_template)
        self.renders_system = _PROBE in self._try_render([_SYSTEM, _USER])
        tool_chat = self._try_render(_TOOL_CHAT)
        written = _detect_call_format(tool_chat)
        # The format in which the template writes tool calls, if Baton can parse it and the template keeps results.
        self.call_format: ToolCallFormat | None = written if "probe_result" in tool_chat else None
        # A template with an unknown format would ask the model for tool calls that Baton cannot parse.
        unreadable = _PROBE in tool_chat and written is None
        self.renders_tools = _PROBE in self._try_render([_USER], tools=[_TOOL]) and not unreadable
        self.control_tokens = self._find_control_tokens(tool_chat)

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

    def _find_control_tokens(self, tool_chat: str) -> ControlTokens:
        """Control tokens are the special tokens, and any other added token that the template or Baton writes."""
        plain_chat = "".join(
            self._try_render(turns, add_generation_prompt=False) for turns in (_PLAIN_CHAT, [_SYSTEM, *_PLAIN_CHAT])
        )
        written = "".join([str(self._pretrained.chat_template), plain_chat, tool_chat, *_MARKERS])
        tokens = {
            token.content
            for token in self._pretrained.added_tokens_decoder.values()
            if token.special or (is_markup(token.content) and token.content in written)
        }
        delimiters = {token for token in tokens - _MARKERS if token in plain_chat} | {self._pretrained.eos_token}
        return ControlTokens(tokens, delimiters)

    def _try_render(self, turns: list[Turn], **arguments: Any) -> str:
        try:
            return self.render(turns, "messages", **{"add_generation_prompt": True, **arguments})
        except RequestError as error:
            if isinstance(error.__cause__, TemplateSyntaxError):
                raise SetupError(f"The chat template is broken: {first_line(error.__cause__)}.") from error
            return ""


def _in_parts(turn: Turn) -> Turn:
    content = turn["content"]
    return {**turn, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else turn


def _detect_call_format(text: str) -> ToolCallFormat | None:
    squeezed = "".join(text.split())
    for call_format in (HERMES, LLAMA_3):
        if "".join(call_format.render(_PROBE, {"a": 1}).split()) in squeezed:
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
