"""Renders a conversation as a prompt. Tools and tool calls that the template would drop are written as plain text."""

from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from pd_master.chat.control_tokens import ControlTokenEscaper
from pd_master.chat.output_format import OutputFormat, ReasoningState, reasoning_state_after
from pd_master.chat.probes import REASONING_KEYS, Turn
from pd_master.chat.repairs import with_arguments
from pd_master.chat.reply_format import CallFormat, ReplyFormat
from pd_master.chat.template import ChatTemplate, Effort
from pd_master.chat.tools import ToolSet
from pd_master.errors import invalid
from pd_master.media.placeholders import MEDIA_MARK, PlaceholderInserter
from pd_master.text.tokenizer import TokenizedPrompt, Tokenizer

_EMPTY_FUNCTION = {"description": "", "parameters": {"type": "object", "properties": {}}}


@dataclass(frozen=True)
class Conversation:
    turns: list[Turn]
    tool_set: ToolSet
    variables: dict[str, Any] = field(default_factory=dict)  # the client's `chat_template_kwargs`
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False  # the template normally writes them itself
    field_name: str = "messages"
    inserter: PlaceholderInserter | None = None  # None if the turns have no files
    effort: Effort | None = None  # how much the model is to reason
    thinking_budget: int | None = None

    def render(self, template: ChatTemplate) -> str:
        template.check_arguments(self.variables)
        if self.continue_final_message and self.turns[-1]["content"].endswith(MEDIA_MARK):
            raise invalid("continue_final_message", "the last message must end in text")
        escaper, reply = ControlTokenEscaper(template.control_tokens, self.field_name), self._reply_format(template)
        turns, tools = self._escaped_turns(escaper), escaper.escape(self.tool_set.tools)
        is_listed = template.lists_tools and reply is template.reply_format
        if reply.calls and not (template.writes_calls and reply.calls == template.reply_format.calls):
            turns = [_calls_as_text(turn, reply.calls) for turn in turns]
        elif reply.calls is None or reply.calls.pairs:
            turns = with_arguments(turns, _as_object)
        if not (template.writes_results and reply.calls == template.reply_format.calls):
            turns = _results_as_text(turns)
        if tools and reply.calls and not is_listed:
            turns = _with_instructions(turns, ToolSet(tools).describe(reply.calls))
        elif template.needs_whole_tools:
            tools = [{**tool, "function": _EMPTY_FUNCTION | tool["function"]} for tool in tools]
        rendered = template.render(
            turns,
            self.field_name,
            self.inserter.parts_of if self.inserter else None,
            tools=tools if tools and is_listed else None,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            **template.thinking_variables(self.effort, self.thinking_budget) | self.variables,
        )
        return escaper.finish(rendered)

    def output_format(self, rendered: str, template: ChatTemplate) -> OutputFormat:
        reply, last = self._reply_format(template), self.turns[-1]
        continued = self.continue_final_message and last["role"] == "assistant"
        prefix = last.get("reasoning", "") + last["content"] if continued else ""
        state = reasoning_state_after(rendered, prefix, reply.reasoning)
        is_closed = not reply.content.opener and rendered.rstrip().endswith(reply.reasoning.closer)
        may_reason = template.supports_reasoning and state is ReasoningState.UNDECIDED and not is_closed
        return OutputFormat(reply, self.tool_set, state, may_reason)

    def encode(self, rendered: str, tokenizer: Tokenizer) -> TokenizedPrompt:
        if self.inserter is not None:
            return self.inserter.encode(rendered, self.field_name, add_special_tokens=self.add_special_tokens)
        return TokenizedPrompt(tokenizer.encode(rendered, self.field_name, add_special_tokens=self.add_special_tokens))

    def _reply_format(self, template: ChatTemplate) -> ReplyFormat:
        """Returns the model's own format, unless it has none that can hold this request's tools."""
        fits = template.has_call_format and self.tool_set.fits(template.reply_format.calls)
        return template.reply_format if fits else template.own_reply_format

    def _escaped_turns(self, escaper: ControlTokenEscaper) -> list[Turn]:
        """Only system messages and a final message that is continued are trusted to keep all their control tokens."""

        def escaped(turn: Turn, name: str) -> Any:
            if name in ("content", *REASONING_KEYS) and turn["role"] in ("system", "assistant"):
                trusted = turn["role"] == "system" or (self.continue_final_message and turn is self.turns[-1])
                return turn[name] if trusted else escaper.escape_delimiters(turn[name])
            return escaper.escape(turn[name])

        return [{name: escaped(turn, name) for name in turn} for turn in self.turns]


def _calls_as_text(turn: Turn, calls: CallFormat) -> Turn:
    functions = [call["function"] for call in turn.get("tool_calls", [])]
    written = calls.write([(function["name"], function["arguments"]) for function in functions])
    content = "\n".join(filter(None, [turn["content"], written]))
    return {name: value for name, value in turn.items() if name != "tool_calls"} | {"content": content}


def _results_as_text(turns: list[Turn]) -> list[Turn]:
    """Parallel results share a turn, as many templates need roles to alternate."""
    rewritten: list[Turn] = []
    for is_result, run in groupby(turns, lambda turn: turn["role"] == "tool"):
        if is_result:
            results = (f"<tool_response>\n{turn['content']}\n</tool_response>" for turn in run)
            rewritten.append({"role": "user", "content": "\n".join(results)})
        else:
            rewritten += run
    return rewritten


def _as_object(arguments: Any) -> dict[str, Any]:
    """An agent sends back even a call that was cut short, whose arguments a template could not go through."""
    return arguments if isinstance(arguments, dict) else {"arguments": arguments}


def _with_instructions(turns: list[Turn], instructions: str) -> list[Turn]:
    if turns[0]["role"] != "system":
        return [{"role": "system", "content": instructions}, *turns]
    return [{**turns[0], "content": f"{turns[0]['content']}\n\n{instructions}"}, *turns[1:]]
