"""Joins forms, markers and free text into one Lark grammar. Each method returns an expression to build on."""

import json
from collections.abc import Callable

from pd_master.grammar.constraints import OutputConstraint, grammar_text


class GrammarBuilder:
    any_text = "TEXT"

    def __init__(self, marker_id: Callable[[str], int | None]) -> None:
        self._marker_id = marker_id
        self._rules = ["TEXT: /(?s:.*)/"]
        self._parts: dict[str, OutputConstraint] = {}

    def literal(self, text: str) -> str:
        return json.dumps(text)

    def marker(self, marker: str) -> str:
        token_id = self._marker_id(marker)
        return self.literal(marker) if token_id is None else f"<[{token_id}]>"

    def text_through(self, marker: str) -> str:
        """Any text, up to and including the marker's first appearance: as its own token, or spelled out with others."""
        spelled = self.rule(f"TEXT {self.literal(marker)}", "[lazy]")
        return spelled if self._marker_id(marker) is None else self.rule(f"{spelled} | TEXT {self.marker(marker)}")

    def form(self, form: OutputConstraint) -> str:
        name = f"part_{len(self._parts)}"
        self._parts[name] = form
        return f"@{name}"

    def rule(self, expression: str, options: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {expression}")
        return name

    def finish(self, start: str, field: str) -> str:
        return grammar_text("\n".join([f"start: {start}", *self._rules]), self._parts, field)
