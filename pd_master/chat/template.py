"""The model's chat template. What it takes, and how the model replies, is found out by rendering probes."""

import inspect
import json
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeAlias, get_args

from jinja2 import TemplateSyntaxError

from baton_common.errors import SetupError, first_line
from pd_master.chat import probes
from pd_master.chat.control_tokens import ControlTokens, is_markup
from pd_master.chat.format_detection import detect_format
from pd_master.chat.probes import FUNCTIONS, QUESTION, SYSTEM, TOOL_RESULT, TOOLS, USER, Turn
from pd_master.chat.repairs import Repair, needed_repairs, repaired
from pd_master.chat.reply_format import FORMATS_BY_TOKEN, HERMES, THINK
from pd_master.errors import RequestError, invalid

Effort: TypeAlias = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_PLAIN_CHAT = [USER, probes.assistant("Hi"), USER]
_TOOL_CHAT = [USER, probes.assistant(calls=[{"probe_key": 1}]), TOOL_RESULT]
_BARE_TOOL = {"type": "function", "function": {"name": FUNCTIONS[0]}}
_OWN_MARKERS = {*THINK, "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"}
_COMMON_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


class ChatTemplate:
    """`eos_ids` are the tokens that end a reply."""

    def __init__(self, pretrained: Any, override: str | None, eos_ids: Iterable[int]) -> None:
        self._pretrained = pretrained
        if override is not None:
            pretrained.chat_template = _read_template(override)
        self._source = str(pretrained.chat_template)
        self._words = set(re.findall(r"\w+", self._source))
        self._reserved = {*inspect.signature(pretrained.apply_chat_template).parameters, "messages", "self"}

        self._repairs: list[Repair] = []
        self._needs_parts = False  # some multimodal templates drop content that is a plain string
        self._needs_parts = QUESTION not in self._try_render([USER]) and QUESTION in self._try_render([_in_parts(USER)])
        self.lists_tools = FUNCTIONS[0] in self._try_render([USER], tools=TOOLS)
        self.needs_whole_tools = self.lists_tools and not self._try_render([USER], tools=[_BARE_TOOL])
        render = partial(self._try_render, add_generation_prompt=False)
        self._repairs = needed_repairs(partial(self._try_render, tools=TOOLS if self.lists_tools else None))

        stops = filter(None, pretrained.convert_ids_to_tokens(list(eos_ids)))
        declared = getattr(pretrained, "response_template", None)
        self.reply_format, self.supports_reasoning = detect_format(render, self._source, stops, declared)
        # For a template that has no format for calls, or none that can hold a request's tools.
        self.own_reply_format = replace(self.reply_format, calls=HERMES, response_template=None)
        tool_chat = self._try_render(_TOOL_CHAT, tools=TOOLS)
        self.writes_calls = "probe_key" in tool_chat
        self.writes_results = probes.RESULT in tool_chat
        if not self.writes_calls and not self.reply_format.declared_calls:
            # Without a list of tools, a token that is only in the vocabulary does not show that the model knows any.
            tokens = pretrained.get_added_vocab() if self.lists_tools else self._source
            usual = HERMES if self.lists_tools else None
            known = next((calls for token, calls in FORMATS_BY_TOKEN.items() if token in tokens), usual)
            self.reply_format = replace(self.reply_format, calls=known or self.reply_format.calls)
        calls = self.reply_format.calls
        is_described = (
            bool(calls or self.reply_format.declared_calls) if self.lists_tools else calls and calls.is_writable
        )
        self.has_call_format = bool(is_described)
        self._efforts = self._find_efforts()
        self.control_tokens = self._find_control_tokens(tool_chat)

    def thinking_variables(self, effort: Effort | None, budget: int | None) -> dict[str, Any]:
        """Returns what a client asks of the model's reasoning, in the variables that this template reads."""
        variables: dict[str, Any] = {}
        if effort is not None or budget is not None:
            variables = dict.fromkeys(["enable_thinking", "thinking"], effort != "none" and budget != 0)
        if effort in self._efforts:
            variables["reasoning_effort"] = self._efforts[effort]
        if budget is not None:
            variables["thinking_budget"] = budget
        return {name: value for name, value in variables.items() if name in self._words}

    def _find_efforts(self) -> dict[Effort | None, str]:
        """Returns the template's word for each effort that it takes."""
        words = {
            effort: effort if re.search(f"[\"']{effort}[\"']", self._source) else _COMMON_EFFORTS.get(effort, effort)
            for effort in (get_args(Effort) if "reasoning_effort" in self._words else ())
        }
        return {effort: word for effort, word in words.items() if self._try_render([USER], reasoning_effort=word)}

    def check_arguments(self, arguments: dict[str, Any]) -> None:
        if reserved := sorted(self._reserved & arguments.keys()):
            raise invalid("chat_template_kwargs", f"{reserved[0]} is not a variable that a request can set")

    def render(
        self, turns: list[Turn], field: str, split_media: Callable[[str], Any] | None, /, **arguments: Any
    ) -> str:
        if not self._pretrained.chat_template:
            raise invalid(field, "this model has no chat template; use /v1/completions, or start with --chat-template")
        turns = repaired(turns, self._repairs)
        if split_media is not None:
            turns = [{**turn, "content": turn["content"] and split_media(turn["content"])} for turn in turns]
        if self._needs_parts:
            turns = list(map(_in_parts, turns))
        try:
            return str(self._pretrained.apply_chat_template(turns, tokenize=False, **arguments))
        except Exception as error:  # a template is a program, and may fail in any way
            raise invalid(field, f"the model's chat template refused them: {first_line(error):.500}") from error

    def _find_control_tokens(self, tool_chat: str) -> ControlTokens:
        """Control tokens are the special tokens, and any other added token that the template or Baton writes."""
        plain_chat = "".join(
            self._try_render(turns, add_generation_prompt=False) for turns in (_PLAIN_CHAT, [SYSTEM, *_PLAIN_CHAT])
        )
        reply = self.reply_format
        written = "".join([self._source, plain_chat, tool_chat, *_OWN_MARKERS, reply.call_markup, *reply.reasoning])
        tokens = {
            token.content
            for token in self._pretrained.added_tokens_decoder.values()
            if token.special or (is_markup(token.content) and token.content in written)
        }
        # A plain chat may show empty reasoning. Any other token in it delimits turns, even one that calls use too.
        markers = _OWN_MARKERS | {marker.strip() for marker in reply.reasoning}
        delimiters = {token for token in tokens - markers if token in plain_chat}
        return ControlTokens(tokens, delimiters | {self._pretrained.eos_token})

    def _try_render(self, turns: list[Turn], **arguments: Any) -> str:
        try:
            return self.render(turns, "messages", None, **{"add_generation_prompt": True, **arguments})
        except RequestError as error:
            if isinstance(error.__cause__, TemplateSyntaxError):
                raise SetupError(f"The chat template is broken: {first_line(error.__cause__)}.") from error
            return ""


def _in_parts(turn: Turn) -> Turn:
    content = turn["content"]
    return {**turn, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else turn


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
