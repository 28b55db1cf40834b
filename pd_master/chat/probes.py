"""The messages and tools with which a chat template is tried. Their words are in no template's own text."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

Turn: TypeAlias = dict[str, Any]

QUESTION, CONTENT, REASONING, RESULT = "probe_question", "probe_content", "probe_reasoning", "probe_result"
INSTRUCTIONS = "probe_instructions"
FUNCTIONS = "probe_first", "probe_second"
CALL_IDS = "probeid01", "probeid02"  # Mistral's templates take nine letters and digits
REASONING_KEYS = "reasoning_content", "reasoning", "thinking"  # templates read one or another

USER: Turn = {"role": "user", "content": QUESTION}
SYSTEM: Turn = {"role": "system", "content": INSTRUCTIONS}
_PARAMETERS = {"type": "object", "properties": {"text": {"type": "string", "description": "A text"}}, "required": []}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A function", "parameters": _PARAMETERS}}
    for name in FUNCTIONS
]
TOOL_RESULT: Turn = {"role": "tool", "tool_call_id": CALL_IDS[0], "name": FUNCTIONS[0], "content": RESULT}


def assistant(content: str = "", reasoning: str = "", calls: Sequence[Mapping[str, Any]] = ()) -> Turn:
    """`calls` has the arguments of each call."""
    turn: Turn = {"role": "assistant", "content": content}
    if reasoning:
        turn |= dict.fromkeys(REASONING_KEYS, reasoning)
    if calls:
        turn["tool_calls"] = [
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
            for call_id, name, arguments in zip(CALL_IDS, FUNCTIONS, calls, strict=False)
        ]
    return turn
