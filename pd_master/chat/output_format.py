"""What an answer may hold besides its content. The parsers and the grammar both follow from this."""

from dataclasses import dataclass

from pd_master.chat import reasoning_parser
from pd_master.chat.conversation import Conversation
from pd_master.chat.reasoning_parser import ReasoningState
from pd_master.chat.template import ChatTemplate
from pd_master.chat.tool_call_parser import ToolCallParser
from pd_master.chat.tools import HERMES, ToolCallFormat, ToolSet
from pd_master.grammar.builder import GrammarBuilder
from pd_master.grammar.constraints import OutputConstraint
from pd_master.text.tokenizer import Tokenizer

_NO_TOOLS = ToolSet([])


@dataclass(frozen=True)
class OutputFormat:
    """The default is plain text, in which nothing is looked for."""

    stage: ReasoningState = ReasoningState.ANSWERING  # where the prompt leaves off
    invites_reasoning: bool = False  # whether a grammar should leave room for it
    tool_set: ToolSet = _NO_TOOLS
    call_format: ToolCallFormat = HERMES

    @classmethod
    def after(cls, prompt: str, conversation: Conversation, template: ChatTemplate) -> "OutputFormat":
        last = conversation.turns[-1]
        continued = conversation.continue_final_message and last["role"] == "assistant"
        begun = [last.get("reasoning_content", ""), last["content"]] if continued else []
        stage = reasoning_parser.stage_after(prompt, "".join(begun))
        undecided = stage is ReasoningState.UNDECIDED and not prompt.rstrip().endswith(reasoning_parser.CLOSER)
        invited = template.invites_reasoning and undecided
        return cls(stage, invited, conversation.tool_set, conversation.call_format(template))

    @property
    def markers(self) -> list[str]:
        """These must reach the parsers even if they are special tokens."""
        thinking = (
            [reasoning_parser.OPENER, reasoning_parser.CLOSER] if self.stage is not ReasoningState.ANSWERING else []
        )
        return thinking + ([self.call_format.opener, self.call_format.closer] if self.tool_set.functions else [])

    def call_parser(self) -> ToolCallParser | None:
        if not (names := {function["name"] for function in self.tool_set.functions}):
            return None
        return ToolCallParser(self.call_format, names, several=self.tool_set.allows_several_calls(self.call_format))

    def grammar(self, form: OutputConstraint | None, tokenizer: Tokenizer) -> tuple[str | None, str]:
        """What the whole answer must match if its content has this form, and the field to blame for it."""
        if form is None and not self.tool_set.enforced:
            return None, ""
        fields = [form.field] if form is not None and self.tool_set.choice != "required" else []
        field = " or ".join(fields + (["tools"] if self.tool_set.enforced else []))
        builder = GrammarBuilder(tokenizer.marker_id)
        return builder.finish(f"{self._reasoning(builder)} ({self._answer(builder, form)})", field), field

    def _reasoning(self, builder: GrammarBuilder) -> str:
        is_open = self.stage in (ReasoningState.OPENED, ReasoningState.REASONING)
        if not (is_open or self.invites_reasoning):
            return ""
        rest = f'{builder.text_through(reasoning_parser.CLOSER)} "\\n"? "\\n"?'
        return rest if is_open else f"({builder.marker(reasoning_parser.OPENER)} {rest})?"

    def _answer(self, builder: GrammarBuilder, form: OutputConstraint | None) -> str:
        if form is not None and not self.tool_set.functions:
            return builder.form(form)
        opener, calls = self.call_format.opener, self.tool_set.calls_grammar(builder, self.call_format)
        only_calls = f"{builder.marker(opener)} {calls}" if opener else calls
        if self.tool_set.choice == "required":
            return only_calls
        if form is not None:
            return f"{builder.form(form)} | {only_calls}"
        if opener:
            return f"{builder.any_text} | {builder.text_through(opener)} {calls}"
        return rf"/\s*[^{{\s](?s:.*)/ | {calls}"
