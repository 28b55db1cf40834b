"""Whether the output may hold reasoning and tool calls. The parsers and the grammar both follow from this."""

from dataclasses import dataclass

from pd_master.chat.conversation import Conversation
from pd_master.chat.reasoning_parser import THINK_END, THINK_START, ReasoningState, reasoning_state_after
from pd_master.chat.template import ChatTemplate
from pd_master.chat.tool_call_parser import ToolCallParser
from pd_master.chat.tools import HERMES, ToolCallFormat, ToolSet
from pd_master.grammar.constraints import GrammarBuilder, OutputConstraint
from pd_master.text.tokenizer import Tokenizer

_NO_TOOLS = ToolSet([])


@dataclass(frozen=True)
class ReasoningAndToolFormat:
    """The default is plain text, in which neither reasoning nor tool calls are looked for."""

    reasoning_state: ReasoningState = ReasoningState.ANSWERING  # the state at the end of the prompt
    may_reason: bool = False  # whether a grammar must leave room for reasoning that the model opens itself
    tool_set: ToolSet = _NO_TOOLS
    call_format: ToolCallFormat = HERMES

    @classmethod
    def for_prompt(cls, prompt: str, conversation: Conversation, template: ChatTemplate) -> "ReasoningAndToolFormat":
        last = conversation.turns[-1]
        continued = conversation.continue_final_message and last["role"] == "assistant"
        prefix = [last.get("reasoning_content", ""), last["content"]] if continued else []
        state = reasoning_state_after(prompt, "".join(prefix))
        undecided = state is ReasoningState.UNDECIDED and not prompt.rstrip().endswith(THINK_END)
        may_reason = template.supports_reasoning and undecided
        return cls(state, may_reason, conversation.tool_set, conversation.call_format(template))

    @property
    def markers(self) -> list[str]:
        """The markers that must reach the parsers as text, even if they are special tokens."""
        thinking = [] if self.reasoning_state is ReasoningState.ANSWERING else [THINK_START, THINK_END]
        return thinking + ([self.call_format.opener, self.call_format.closer] if self.tool_set.functions else [])

    def tool_call_parser(self) -> ToolCallParser | None:
        if not (names := {function["name"] for function in self.tool_set.functions}):
            return None
        return ToolCallParser(self.call_format, names, parallel=self.tool_set.allows_parallel_calls(self.call_format))

    def grammar(self, constraint: OutputConstraint | None, tokenizer: Tokenizer) -> tuple[str | None, str]:
        """Returns the grammar for the whole output, given the constraint on its content, and the field for errors."""
        if constraint is None and not self.tool_set.enforced:
            return None, ""
        fields = [constraint.field] if constraint is not None and self.tool_set.choice != "required" else []
        field = " or ".join(fields + (["tools"] if self.tool_set.enforced else []))
        builder = GrammarBuilder(tokenizer.marker_id)
        start = f"{self._reasoning_grammar(builder)} ({self._content_grammar(builder, constraint)})"
        return builder.finish(start, field), field

    def _reasoning_grammar(self, builder: GrammarBuilder) -> str:
        is_open = self.reasoning_state in (ReasoningState.OPENED, ReasoningState.REASONING)
        if not (is_open or self.may_reason):
            return ""
        rest = f'{builder.text_through(THINK_END)} "\\n"? "\\n"?'
        return rest if is_open else f"({builder.marker(THINK_START)} {rest})?"

    def _content_grammar(self, builder: GrammarBuilder, constraint: OutputConstraint | None) -> str:
        if constraint is not None and not self.tool_set.functions:
            return builder.constraint(constraint)
        opener, calls = self.call_format.opener, self.tool_set.calls_grammar(builder, self.call_format)
        only_calls = f"{builder.marker(opener)} {calls}" if opener else calls
        if self.tool_set.choice == "required":
            return only_calls
        if constraint is not None:
            return f"{builder.constraint(constraint)} | {only_calls}"
        if opener:
            return f"{builder.any_text} | {builder.text_through(opener)} {calls}"
        return rf"/\s*[^{{\s](?s:.*)/ | {calls}"
