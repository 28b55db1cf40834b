"""Rewrites a conversation as agents send it into one that the model's template takes.

Templates refuse or drop much that the APIs allow. Each repair here has a probe, and is used only for a template that
fails the probe as it is and passes it repaired. Any other template gets the conversation as the client wrote it. A
repair never depends on later turns, so a conversation that grows keeps its prefix in the cache.
"""

import hashlib
from collections.abc import Callable
from itertools import groupby
from typing import Any, NamedTuple, TypeAlias

from pd_master.chat import probes
from pd_master.chat.json_values import to_json
from pd_master.chat.probes import CONTENT, INSTRUCTIONS, QUESTION, REASONING_KEYS, SYSTEM, TOOL_RESULT, USER, Turn

Repair: TypeAlias = Callable[[list[Turn]], list[Turn]]


def _joined(turns: list[Turn]) -> Turn:
    calls = [call for turn in turns for call in turn.get("tool_calls", [])]
    content = "\n\n".join(filter(None, (turn["content"] for turn in turns)))
    return (
        {key: value for turn in turns for key, value in turn.items()}
        | {"content": content}
        | ({"tool_calls": calls} if calls else {})
    )


def _leading_system_turns(turns: list[Turn]) -> int:
    return next((number for number, turn in enumerate(turns) if turn["role"] != "system"), len(turns))


def _join_leading_system_turns(turns: list[Turn]) -> list[Turn]:
    count = _leading_system_turns(turns)
    return [_joined(turns[:count]), *turns[count:]] if count else turns


def _system_as_user(turns: list[Turn]) -> list[Turn]:
    return _join_repeated_roles([{**turn, "role": "user"} if turn["role"] == "system" else turn for turn in turns])


def _late_system_as_user(turns: list[Turn]) -> list[Turn]:
    count = _leading_system_turns(turns)
    is_late = any(turn["role"] == "system" for turn in turns[count:])
    return turns[:count] + _system_as_user(turns[count:]) if is_late else turns


def _join_repeated_roles(turns: list[Turn]) -> list[Turn]:
    runs = [(role, list(run)) for role, run in groupby(turns, lambda turn: turn["role"])]
    return [turn for role, run in runs for turn in ([_joined(run)] if role in ("user", "assistant") else run)]


def _answer_before_user(turns: list[Turn]) -> list[Turn]:
    """Puts an assistant's turn between a tool's result and a user's turn. Such templates refuse an empty one."""
    repaired: list[Turn] = []
    for turn in turns:
        if turn["role"] in ("user", "system") and repaired and repaired[-1]["role"] == "tool":
            repaired.append({"role": "assistant", "content": "..."})
        repaired.append(turn)
    return repaired


def with_arguments(turns: list[Turn], change: Callable[[Any], Any]) -> list[Turn]:
    """Changes the arguments of every call."""

    def changed(call: dict[str, Any]) -> dict[str, Any]:
        return {**call, "function": {**call["function"], "arguments": change(call["function"]["arguments"])}}

    return [
        {**turn, "tool_calls": [*map(changed, turn["tool_calls"])]} if "tool_calls" in turn else turn for turn in turns
    ]


def _arguments_as_text(turns: list[Turn]) -> list[Turn]:
    return with_arguments(turns, lambda given: given if isinstance(given, str) else to_json(given))


def _with_new_ids(turns: list[Turn], new_id: Callable[[int, dict[str, Any]], str]) -> list[Turn]:
    """A result takes the new id of the latest call that had its id."""
    ids: dict[str, str] = {}
    repaired, count = [], 0
    for turn in turns:
        calls = [{**call, "id": new_id(n, call)} for n, call in enumerate(turn.get("tool_calls", []), count)]
        ids |= {old["id"]: new["id"] for old, new in zip(turn.get("tool_calls", []), calls, strict=True)}
        count += len(calls)
        result = {"tool_call_id": ids.get(turn.get("tool_call_id", ""), "000000000")} if turn["role"] == "tool" else {}
        repaired.append(turn | result | ({"tool_calls": calls} if calls else {}))
    return repaired


def _short_ids(turns: list[Turn]) -> list[Turn]:
    def short(_: int, call: dict[str, Any]) -> str:
        return call["id"] if len(call["id"]) == 9 else hashlib.sha256(call["id"].encode()).hexdigest()[:9]

    return _with_new_ids(turns, short)


def _names_in_ids(turns: list[Turn]) -> list[Turn]:
    """Kimi's template writes only a call's id, which the model makes of the name."""
    return _with_new_ids(turns, lambda number, call: f"functions.{call['function']['name']}:{number}")


def _name_results(turns: list[Turn]) -> list[Turn]:
    names: dict[str, str] = {}
    repaired = []
    for turn in turns:
        names |= {call["id"]: call["function"]["name"] for call in turn.get("tool_calls", [])}
        repaired.append(
            {"name": names.get(turn.get("tool_call_id", ""), ""), **turn} if turn["role"] == "tool" else turn
        )
    return repaired


def _empty_reasoning(turns: list[Turn]) -> list[Turn]:
    return [dict.fromkeys(REASONING_KEYS, "") | turn if turn["role"] == "assistant" else turn for turn in turns]


def _content_into_reasoning(turns: list[Turn]) -> list[Turn]:
    def moved(turn: Turn) -> Turn:
        reasoning = "\n\n".join(filter(None, [turn["reasoning"], turn["content"]]))
        return turn | dict.fromkeys(REASONING_KEYS, reasoning) | {"content": ""}

    return [moved(turn) if "tool_calls" in turn and "reasoning" in turn else turn for turn in turns]


def _one_call_in_a_turn(turns: list[Turn]) -> list[Turn]:
    """Each of several calls gets a turn of its own, which its result follows."""
    repaired: list[Turn] = []
    waiting: list[dict[str, Any]] = []
    for turn in turns:
        if turn["role"] != "tool":
            waiting = turn.get("tool_calls", [])[1:]
        elif waiting and repaired[-1]["role"] == "tool":
            repaired.append({"role": "assistant", "content": "", "tool_calls": [waiting.pop(0)]})
        repaired.append({**turn, "tool_calls": turn["tool_calls"][:1]} if "tool_calls" in turn else turn)
    return repaired


class _Probe(NamedTuple):
    repair: Repair
    turns: list[Turn]
    words: list[str]  # which the prompt must have in this order


_LATER = "probe_later"
_CALL, _ANSWER = probes.assistant(calls=[{"probe_key": 1}]), probes.assistant(CONTENT)
_CALL_WORDS = [QUESTION, probes.FUNCTIONS[0], "probe_key", probes.RESULT]
_LONG_ID = "call_0123456789abcdef"
_PROBES = [
    _Probe(_empty_reasoning, [USER, _ANSWER, USER], [QUESTION, CONTENT]),
    _Probe(_system_as_user, [SYSTEM, USER], [INSTRUCTIONS, QUESTION]),
    _Probe(_join_leading_system_turns, [SYSTEM, {**SYSTEM, "content": _LATER}, USER], [INSTRUCTIONS, _LATER]),
    _Probe(_late_system_as_user, [USER, _ANSWER, SYSTEM, {**USER, "content": _LATER}], [CONTENT, INSTRUCTIONS, _LATER]),
    _Probe(_join_repeated_roles, [USER, {**USER, "content": _LATER}], [QUESTION, _LATER]),
    *(_Probe(repair, [USER, _CALL, TOOL_RESULT], _CALL_WORDS) for repair in (_arguments_as_text, _names_in_ids)),
    _Probe(_short_ids, _with_new_ids([USER, _CALL, TOOL_RESULT], lambda *_: _LONG_ID), _CALL_WORDS),
    _Probe(_name_results, [USER, _CALL, {k: v for k, v in TOOL_RESULT.items() if k != "name"}], _CALL_WORDS),
    _Probe(_answer_before_user, [USER, _CALL, TOOL_RESULT, {**USER, "content": _LATER}], [probes.RESULT, _LATER]),
    _Probe(_content_into_reasoning, [USER, probes.assistant(CONTENT, _LATER, [{}]), TOOL_RESULT], [probes.RESULT]),
    _Probe(
        _one_call_in_a_turn,
        [
            USER,
            probes.assistant(calls=[{}, {"probe_key": 1}]),
            *[{**TOOL_RESULT, "tool_call_id": i} for i in probes.CALL_IDS],
        ],
        [QUESTION, "probe_key"],
    ),
]


def needed_repairs(render: Callable[[list[Turn]], str]) -> list[Repair]:
    """`render` returns "" if the template fails. The repairs are in the order in which to apply them."""
    needed: list[Repair] = []

    def passes(turns: list[Turn], words: list[str]) -> bool:
        rest = render(repaired(turns, needed))
        for word in words:
            _, found, rest = rest.partition(word)
            if not found:
                return False
        return True

    for repair, turns, words in _PROBES:
        if not passes(turns, words) and passes(repair(turns), words):
            needed.insert(0, repair)
    return needed


def repaired(turns: list[Turn], repairs: list[Repair]) -> list[Turn]:
    for repair in repairs:
        turns = repair(turns)
    return turns
