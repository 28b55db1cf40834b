"""The grammar of a whole reply in the model's own format: its reasoning, and then its content or its tool calls.

llguidance's lexer never goes back, so fixed text that is adjacent is always given to it as one piece.
"""

from typing import Any

from pd_master.chat import schemas
from pd_master.chat.json_values import escaped
from pd_master.chat.output_format import OutputFormat, ReasoningState
from pd_master.chat.reply_format import CALL_ID, HOLES, INDEX, NAME, CallFormat, Pairs, atoms
from pd_master.grammar.constraints import GrammarBuilder, OutputConstraint
from pd_master.text.tokenizer import Tokenizer

_HOLES = {CALL_ID: "/[A-Za-z0-9_]{1,40}/", INDEX: "/[0-9]{1,4}/"}
_LINE_BREAKS = r' "\n"? "\n"? "\n"?'


def reply_grammar(
    output: OutputFormat, constraint: OutputConstraint | None, tokenizer: Tokenizer
) -> tuple[str | None, str]:
    """Returns the grammar, given the constraint on the content, and the field to name in its errors."""
    tool_set = output.tool_set
    if constraint is None and not tool_set.enforced:
        return None, ""
    fields = [constraint.field] if constraint is not None and tool_set.choice != "required" else []
    field = " or ".join(fields + (["tools"] if tool_set.enforced else []))
    builder = GrammarBuilder(tokenizer.marker_ids(output.reply.section_markup + output.reply.call_markup))
    grammar = _ReplyGrammar(builder, output)
    return builder.finish(f"{grammar.reasoning()} ({grammar.answer(constraint)})", field), field


class _ReplyGrammar:
    """Each method returns an expression."""

    def __init__(self, builder: GrammarBuilder, output: OutputFormat) -> None:
        self._builder = builder
        self._output = output

    def reasoning(self) -> str:
        opener, closer = self._output.reply.reasoning
        is_open = self._output.reasoning_state in (ReasoningState.OPENED, ReasoningState.REASONING)
        if not (is_open or self._output.may_reason):
            return ""
        rest = self._builder.text_through(closer.strip()) + ("" if self._output.reply.content.opener else _LINE_BREAKS)
        return rest if is_open else f"({self._builder.fixed(opener.rstrip())} {rest})?"

    def answer(self, constraint: OutputConstraint | None) -> str:
        builder, output = self._builder, self._output
        opener, closer = output.reply.content
        if output.reasoning_state is ReasoningState.ANSWERING:  # a message is continued, so its content is open
            opener = ""
        inside = builder.any_text if constraint is None else builder.constraint(constraint)
        content = f"{builder.fixed(opener)} {inside}" + (f" ({builder.fixed(closer)})?" if closer else "")
        if not output.tool_set.functions:
            return content
        calls = output.reply.calls
        assert calls is not None
        arguments = {name: self._arguments(calls, function) for name, function in output.tool_set.functions.items()}
        rest = self._markup(calls.last.rstrip())
        if output.allows_parallel_calls and calls.between is not None:
            rest = f"{self._call(calls.between, arguments)}* {rest}"
        if output.tool_set.choice == "required":
            return f"{self._call(calls.first, arguments)} {rest}"
        if constraint is not None or opener:
            return f"{content} | {self._call(calls.first, arguments)} {rest}"
        if calls.is_bare:
            return rf"/\s{{1,40}}/? (/[^{{\s](?s:.*)/ | {self._call(calls.first, arguments)} {rest})"
        trigger = _trigger(calls.first)
        call = self._call(calls.first.removeprefix(trigger), arguments)
        return f"{content} | {builder.text_through(trigger)} {call} {rest}"

    def _call(self, header: str, arguments: dict[str, str]) -> str:
        headers = {name: header.replace(NAME, escaped(name)) for name in arguments}
        return self._builder.rule(" | ".join(f"{self._markup(headers[name])} {own}" for name, own in arguments.items()))

    def _markup(self, text: str) -> str:
        return " ".join(_HOLES.get(piece) or self._builder.fixed(piece) for piece in HOLES.split(text))

    def _arguments(self, calls: CallFormat, function: dict[str, Any]) -> str:
        parameters, strict = function.get("parameters", {}), bool(function.get("strict"))
        if calls.pairs is not None:
            return self._pairs(calls.pairs, parameters, strict=strict)
        exact = strict or self._output.tool_set.choice == "required"
        schema = schemas.closed(parameters) if exact else {"type": "object"}
        return self._builder.constraint(OutputConstraint.of_schema(schema, "tools", strict=strict))

    def _pairs(self, pairs: Pairs, parameters: schemas.Schema, *, strict: bool) -> str:
        """Arguments come in the schema's order. Each has one rule as the first, and one as a later one."""
        builder, required = self._builder, schemas.required_by(parameters)
        as_first = as_later = ""
        for key in reversed(schemas.argument_names(parameters)):
            before_value, value = self._value(pairs, parameters, key, strict=strict)
            first, later = (
                f"{builder.fixed(separator + pairs.before_key + key + before_value)} {value} {as_later}"
                for separator in ("", pairs.separator)
            )
            as_first = builder.rule(first if key in required else f"{first} | {as_first}")
            as_later = builder.rule(later if key in required else f"{later} | {as_later}")
        return as_first

    def _value(self, pairs: Pairs, parameters: schemas.Schema, key: str, *, strict: bool) -> tuple[str, str]:
        """Returns the markup before an argument's value, and the expression for the value with the markup after it."""
        builder, parts = self._builder, schemas.argument_parts(parameters, key)
        quote = pairs.quote if len(pairs.quote) > 1 else ""  # a string in plain quotes is JSON already
        if schemas.is_plain_text(parts) and (closer := pairs.after_value or quote):
            texts = [choice for choice in schemas.choices_in(parts) if isinstance(choice, str)]
            value = " | ".join(builder.fixed(text + closer) for text in texts) or builder.text_through(closer)
            return pairs.before_value["string"] + quote, builder.rule(value)
        schema = schemas.of_argument(parameters, key)
        value = builder.constraint(OutputConstraint.of_schema(schema, "tools", strict=strict))
        kind = min(schemas.types_in(parts) & pairs.before_value.keys() - {"string"}, default="object")
        return pairs.before_value[kind], f"{value} {builder.fixed(pairs.after_value)}"


def _trigger(first: str) -> str:
    """Returns the start of a call's markup, through its first tag, after which the model is held to a call."""
    before_hole = atoms(HOLES.split(first)[0])
    tags = (number for number, atom in enumerate(before_hole, 1) if len(atom) > 2 and atom[0] in "<[")
    return "".join(before_hole[: next(tags, None)])
