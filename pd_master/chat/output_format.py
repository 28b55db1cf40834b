"""What one request's output may hold. Its parser and its grammar both follow from this."""

from dataclasses import dataclass, field
from enum import Enum, auto

from pd_master.chat.reply_format import ReplyFormat, Section
from pd_master.chat.tools import ToolSet


class ReasoningState(Enum):
    UNDECIDED = auto()  # the output may yet begin with the opener of reasoning
    OPENED = auto()  # the prompt ends with that opener
    REASONING = auto()
    ANSWERING = auto()


@dataclass(frozen=True)
class OutputFormat:
    reply: ReplyFormat
    tool_set: ToolSet = field(default_factory=lambda: ToolSet([]))
    reasoning_state: ReasoningState = ReasoningState.UNDECIDED  # the state at the end of the prompt
    may_reason: bool = False  # whether a grammar must leave room for reasoning that the model opens itself

    @property
    def markup(self) -> str:
        """A special token that is in this must reach the parser as text."""
        reply = self.reply
        sections = " ".join(reply.content) if self.reasoning_state is ReasoningState.ANSWERING else reply.section_markup
        return sections + (reply.call_markup if self.tool_set.functions else "")

    @property
    def allows_parallel_calls(self) -> bool:
        calls = self.reply.calls
        return self.tool_set.parallel and (calls is None or calls.between is not None)


def reasoning_state_after(prompt: str, prefix: str, reasoning: Section) -> ReasoningState:
    """Returns the state at a prompt's end. `prefix` is the reasoning and content of a message that is continued."""
    opener, closer = reasoning.opener.strip(), reasoning.closer.strip()
    if prompt.rstrip().endswith(opener):
        return ReasoningState.OPENED
    if not prefix.strip():
        return ReasoningState.UNDECIDED
    # The opener may be the template's or the client's. One in an earlier message, or in mid-message, opens nothing.
    _, found, rest = prompt.rpartition(opener)
    is_all = "".join(rest.split()) == "".join(prefix.split()).removeprefix("".join(opener.split()))
    return ReasoningState.REASONING if found and is_all and closer not in rest else ReasoningState.ANSWERING
