"""Renders a conversation as a prompt. Tools and tool calls that the template would drop are written as plain text."""

from dataclasses import dataclass, field, replace
from typing import Any

from pd_master.chat.control_tokens import ControlTokenEscaper
from pd_master.chat.template import ChatTemplate, Turn
from pd_master.chat.tools import HERMES, ToolCallFormat, ToolSet
from pd_master.errors import invalid
from pd_master.media.placeholders import MEDIA_MARK, PlaceholderInserter
from pd_master.text.tokenizer import TokenizedPrompt, Tokenizer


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

    def call_format(self, template: ChatTemplate) -> ToolCallFormat:
        return (template.renders_tools and template.call_format) or HERMES

    def render(self, template: ChatTemplate) -> str:
        template.check_arguments(self.variables)
        escaper = ControlTokenEscaper(template.control_tokens, self.field_name)
        turns = self._escaped_turns(escaper)
        tool_set = replace(self.tool_set, tools=escaper.escape(self.tool_set.tools))
        if template.call_format != self.call_format(template):
            turns = _calls_as_text(turns)
        if tool_set.tools and not template.renders_tools:
            turns = _with_instructions(turns, tool_set.describe(), "system" if template.renders_system else "user")
        if self.inserter is not None:
            if self.continue_final_message and turns[-1]["content"].endswith(MEDIA_MARK):
                raise invalid("continue_final_message", "the last message must end in text")
            turns = [{**turn, "content": self.inserter.parts_of(turn["content"])} for turn in turns]
        rendered = template.render(
            turns,
            self.field_name,
            tools=tool_set.tools if tool_set.tools and template.renders_tools else None,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            **self.variables,
        )
        return escaper.finish(rendered)

    def encode(self, rendered: str, tokenizer: Tokenizer) -> TokenizedPrompt:
        if self.inserter is not None:
            return self.inserter.encode(rendered, self.field_name, add_special_tokens=self.add_special_tokens)
        return TokenizedPrompt(tokenizer.encode(rendered, self.field_name, add_special_tokens=self.add_special_tokens))

    def _escaped_turns(self, escaper: ControlTokenEscaper) -> list[Turn]:
        """Only system messages and a final message that is continued are trusted to keep all their control tokens."""

        def escaped(turn: Turn, name: str) -> Any:
            if name in ("content", "reasoning", "reasoning_content") and turn["role"] in ("system", "assistant"):
                trusted = turn["role"] == "system" or (self.continue_final_message and turn is self.turns[-1])
                return turn[name] if trusted else escaper.escape_delimiters(turn[name])
            return escaper.escape(turn[name])

        return [{name: escaped(turn, name) for name in turn} for turn in self.turns]


def _calls_as_text(turns: list[Turn]) -> list[Turn]:
    """Writes calls and results as text. Parallel results share a turn, as many templates need roles to alternate."""
    paragraphs: list[tuple[Turn, list[str]]] = []
    after_result = False
    for turn in turns:
        if turn["role"] == "tool":
            if not after_result:
                paragraphs.append(({"role": "user"}, []))
            paragraphs[-1][1].append(f"<tool_response>\n{turn['content']}\n</tool_response>")
        else:
            functions = [call["function"] for call in turn.get("tool_calls", [])]
            calls = [HERMES.render(function["name"], function["arguments"]) for function in functions]
            paragraphs.append(({k: v for k, v in turn.items() if k != "tool_calls"}, [turn["content"], *calls]))
        after_result = turn["role"] == "tool"
    return [{**turn, "content": "\n".join(filter(None, texts))} for turn, texts in paragraphs]


def _with_instructions(turns: list[Turn], instructions: str, role: str) -> list[Turn]:
    """Adds the instructions to the system turn, or to the first user turn if the template has no system turn."""
    at = 0 if role == "system" else next((i for i, turn in enumerate(turns) if turn["role"] == role), 0)
    if turns[at]["role"] != role:
        return [{"role": role, "content": instructions}, *turns]
    texts = [turns[at]["content"], instructions]
    content = "\n\n".join(texts if role == "system" else reversed(texts))
    return [*turns[:at], {**turns[at], "content": content}, *turns[at + 1 :]]
