"""What an answer may hold besides its content. The parsers and the grammar both follow from this."""

from dataclasses import dataclass

from pd_master.chat import reasoning
from pd_master.chat.calls import CallParser
from pd_master.chat.conversation import Conversation
from pd_master.chat.reasoning import Stage
from pd_master.chat.template import ChatTemplate
from pd_master.chat.tools import HERMES, CallFormat, Toolbox
from pd_master.grammar.builder import GrammarBuilder
from pd_master.grammar.forms import Form
from pd_master.text.tokenizer import Tokenizer

_NO_TOOLS = Toolbox([])


@dataclass(frozen=True)
class Layout:
    """The default is plain text, in which nothing is looked for."""

    stage: Stage = Stage.ANSWERING  # where the prompt leaves off
    invites_reasoning: bool = False  # whether a grammar should leave room for it
    toolbox: Toolbox = _NO_TOOLS
    call_format: CallFormat = HERMES

    @classmethod
    def after(cls, prompt: str, conversation: Conversation, template: ChatTemplate) -> "Layout":
        last = conversation.turns[-1]
        continued = conversation.continue_final_message and last["role"] == "assistant"
        begun = [last.get("reasoning_content", ""), last["content"]] if continued else []
        stage = reasoning.stage_after(prompt, "".join(begun))
        undecided = stage is Stage.UNDECIDED and not prompt.rstrip().endswith(reasoning.CLOSER)
        invited = template.invites_reasoning and undecided
        return cls(stage, invited, conversation.toolbox, conversation.call_format(template))

    @property
    def markers(self) -> list[str]:
        """These must reach the parsers even if they are special tokens."""
        thinking = [reasoning.OPENER, reasoning.CLOSER] if self.stage is not Stage.ANSWERING else []
        return thinking + ([self.call_format.opener, self.call_format.closer] if self.toolbox.functions else [])

    def call_parser(self) -> CallParser | None:
        if not (names := {function["name"] for function in self.toolbox.functions}):
            return None
        return CallParser(self.call_format, names, several=self.toolbox.allows_several_calls(self.call_format))

    def grammar(self, form: Form | None, tokenizer: Tokenizer) -> tuple[str | None, str]:
        """What the whole answer must match if its content has this form, and the field to blame for it."""
        if form is None and not self.toolbox.enforced:
            return None, ""
        fields = [form.field] if form is not None and self.toolbox.choice != "required" else []
        field = " or ".join(fields + (["tools"] if self.toolbox.enforced else []))
        builder = GrammarBuilder(tokenizer.marker_id)
        return builder.finish(f"{self._reasoning(builder)} ({self._answer(builder, form)})", field), field

    def _reasoning(self, builder: GrammarBuilder) -> str:
        is_open = self.stage in (Stage.OPENED, Stage.REASONING)
        if not (is_open or self.invites_reasoning):
            return ""
        rest = f'{builder.text_through(reasoning.CLOSER)} "\\n"? "\\n"?'
        return rest if is_open else f"({builder.marker(reasoning.OPENER)} {rest})?"

    def _answer(self, builder: GrammarBuilder, form: Form | None) -> str:
        if form is not None and not self.toolbox.functions:
            return builder.form(form)
        opener, calls = self.call_format.opener, self.toolbox.calls_grammar(builder, self.call_format)
        only_calls = f"{builder.marker(opener)} {calls}" if opener else calls
        if self.toolbox.choice == "required":
            return only_calls
        if form is not None:
            return f"{builder.form(form)} | {only_calls}"
        if opener:
            return f"{builder.any_text} | {builder.text_through(opener)} {calls}"
        return rf"/\s*[^{{\s](?s:.*)/ | {calls}"
