"""Splits the reasoning at the start of the output from the content, as the text arrives."""

from enum import Enum, auto

from pd_master.text.stops import split_before_partial

THINK_START, THINK_END = "<think>", "</think>"
_MAX_SPACE_BEFORE_OPENER = 16


class ReasoningState(Enum):
    UNDECIDED = auto()  # the output may yet begin with `<think>`
    OPENED = auto()  # the prompt ends with `<think>`
    REASONING = auto()
    ANSWERING = auto()


def reasoning_state_after(prompt: str, prefix: str) -> ReasoningState:
    """Returns the state at a prompt's end. `prefix` is the reasoning and content of a message that is continued."""
    if prompt.rstrip().endswith(THINK_START):
        return ReasoningState.OPENED
    if not prefix.strip():
        return ReasoningState.UNDECIDED
    # `<think>` may be the template's or the client's. One in an earlier message, or in mid-message, opens nothing.
    _, opener, reasoning = prompt.rpartition(THINK_START)
    is_all = "".join(reasoning.split()) == "".join(prefix.split()).removeprefix(THINK_START)
    return ReasoningState.REASONING if opener and is_all and THINK_END not in reasoning else ReasoningState.ANSWERING


class ReasoningParser:
    """Drops `<think>` and `</think>`, and the line breaks that follow each."""

    def __init__(self, state: ReasoningState) -> None:
        self._state = ReasoningState.REASONING if state is ReasoningState.OPENED else state
        self._held = ""
        self._after_marker = state is ReasoningState.OPENED

    def add(self, text: str, *, last: bool) -> tuple[str, str]:
        """Returns the reasoning and the content that are now certain. Text that may begin a marker is held back."""
        text, self._held, reasoning = self._held + text, "", ""
        if self._state is ReasoningState.UNDECIDED:
            text = self._decide(text, last=last)
        if self._state is ReasoningState.REASONING:
            reasoning, text = self._split_reasoning(self._trim(text), last=last)
        return reasoning, self._trim(text)

    def _decide(self, text: str, *, last: bool) -> str:
        start = text[:_MAX_SPACE_BEFORE_OPENER].lstrip() + text[_MAX_SPACE_BEFORE_OPENER:]
        if start.startswith(THINK_START):
            self._state, self._after_marker = ReasoningState.REASONING, True
            return start.removeprefix(THINK_START)
        if THINK_START.startswith(start) and not last:
            self._held = text
            return ""
        self._state = ReasoningState.ANSWERING
        return text

    def _split_reasoning(self, text: str, *, last: bool) -> tuple[str, str]:
        reasoning, closer, rest = text.partition(THINK_END)
        if closer:
            self._state, self._after_marker = ReasoningState.ANSWERING, True
        elif not last:
            reasoning, self._held = split_before_partial(text, [THINK_END])
        return reasoning, rest

    def _trim(self, text: str) -> str:
        if self._after_marker:
            text = text.lstrip("\n")
            self._after_marker = not text
        return text
