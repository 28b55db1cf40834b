"""A conversation as the model's prompt. What the template would drop is written into turns that it keeps."""

from dataclasses import dataclass, field, replace
from typing import Any

from pd_master.chat.control_tokens import ControlTokenEscaper
from pd_master.chat.template import ChatTemplate, Turn
from pd_master.chat.tools import HERMES, ToolCallFormat, ToolSet
from pd_master.errors import invalid
from pd_master.media.placeholders import MARK, PlaceholderInserter
from pd_master.serving.prompt import Prompt
from pd_master.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Conversation:
    turns: list[Turn]
    tool_set: ToolSet
    variables: dict[str, Any] = field(default_factory=dict)  # the client's, for the template
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False  # the template has placed them
    field_name: str = "messages"
    placer: PlaceholderInserter | None = None  # of the files that the turns have marks for

    def call_format(self, template: ChatTemplate) -> ToolCallFormat:
        return (template.shows_tools and template.call_format) or HERMES

    def render(self, template: ChatTemplate) -> str:
        template.check_arguments(self.variables)
        escaper = ControlTokenEscaper(template.control_tokens, self.field_name)
        turns, tool_set = (
            self._escaped_turns(escaper),
            replace(self.tool_set, tools=escaper.escape(self.tool_set.tools)),
        )
        if template.call_format != self.call_format(template):
            turns = _calls_as_text(turns)
        if tool_set.tools and not template.shows_tools:
            turns = _with_instructions(turns, tool_set.describe(), "system" if template.shows_system else "user")
        if self.placer is not None:
            if self.continue_final_message and turns[-1]["content"].endswith(MARK):
                raise invalid("continue_final_message", "the last message must end in text")
            turns = [{**turn, "content": self.placer.parts_of(turn["content"])} for turn in turns]
        rendered = template.render(
            turns,
            self.field_name,
            tools=tool_set.tools if tool_set.tools and template.shows_tools else None,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            **self.variables,
        )
        return escaper.finish(rendered)

    def encode(self, rendered: str, tokenizer: Tokenizer) -> Prompt:
        if self.placer is not None:
            return self.placer.prompt(rendered, self.field_name, add_special_tokens=self.add_special_tokens)
        return Prompt(tokenizer.encode(rendered, self.field_name, add_special_tokens=self.add_special_tokens))

    def _escaped_turns(self, escaper: ControlTokenEscaper) -> list[Turn]:
        """Only the client's own words keep all their control tokens: its instructions, and an answer that it begins."""

        def escaped(turn: Turn, name: str) -> Any:
            if name in ("content", "reasoning", "reasoning_content") and turn["role"] in ("system", "assistant"):
                own = turn["role"] == "system" or (self.continue_final_message and turn is self.turns[-1])
                return turn[name] if own else escaper.escape_delimiters(turn[name])
            return escaper.escape(turn[name])

        return [{name: escaped(turn, name) for name in turn} for turn in self.turns]


def _calls_as_text(turns: list[Turn]) -> list[Turn]:
    """The results of parallel calls share one turn, since many templates want the roles to alternate."""
    paragraphs: list[tuple[Turn, list[str]]] = []
    after_result = False
    for turn in turns:
        if turn["role"] == "tool":
            if not after_result:
                paragraphs.append(({"role": "user"}, []))
            paragraphs[-1][1].append(f"<tool_response>\n{turn['content']}\n</tool_response>")
        else:
            functions = [call["function"] for call in turn.get("tool_calls", [])]
            calls = [HERMES.write(function["name"], function["arguments"]) for function in functions]
            paragraphs.append(({k: v for k, v in turn.items() if k != "tool_calls"}, [turn["content"], *calls]))
        after_result = turn["role"] == "tool"
    return [{**turn, "content": "\n".join(filter(None, texts))} for turn, texts in paragraphs]


def _with_instructions(turns: list[Turn], instructions: str, role: str) -> list[Turn]:
    """Adds them to the opening system turn, or, for a template that has none, to the user's first."""
    at = 0 if role == "system" else next((i for i, turn in enumerate(turns) if turn["role"] == role), 0)
    if turns[at]["role"] != role:
        return [{"role": role, "content": instructions}, *turns]
    texts = [turns[at]["content"], instructions]
    content = "\n\n".join(texts if role == "system" else reversed(texts))
    return [*turns[:at], {**turns[at], "content": content}, *turns[at + 1 :]]
