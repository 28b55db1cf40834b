"""Splits the reasoning at the start of an answer from the rest, as the text arrives."""

from enum import Enum, auto

from pd_master.text.stops import split_before_partial

OPENER, CLOSER = "<think>", "</think>"
_MAX_SPACE_BEFORE_OPENER = 16


class ReasoningState(Enum):
    UNDECIDED = auto()  # the answer may yet begin with the opener
    OPENED = auto()  # the prompt ends with the opener
    REASONING = auto()
    ANSWERING = auto()


def stage_after(prompt: str, begun: str) -> ReasoningState:
    """Where a prompt leaves off. `begun` is what the client has written of the answer, its reasoning first."""
    if prompt.rstrip().endswith(OPENER):
        return ReasoningState.OPENED
    if not begun.strip():
        return ReasoningState.UNDECIDED
    # The opener may be the template's or the client's. One in an earlier message, or in mid-answer, opens nothing.
    _, opener, thought = prompt.rpartition(OPENER)
    is_all = "".join(thought.split()) == "".join(begun.split()).removeprefix(OPENER)
    return ReasoningState.REASONING if opener and is_all and CLOSER not in thought else ReasoningState.ANSWERING


class ReasoningParser:
    """It drops the two markers, and the line breaks that follow each."""

    def __init__(self, stage: ReasoningState) -> None:
        self._stage = ReasoningState.REASONING if stage is ReasoningState.OPENED else stage
        self._held = ""
        self._after_marker = stage is ReasoningState.OPENED

    def add(self, text: str, *, last: bool) -> tuple[str, str]:
        """The reasoning and the other text that are now certain."""
        text, self._held, reasoning = self._held + text, "", ""
        if self._stage is ReasoningState.UNDECIDED:
            text = self._decide(text, last=last)
        if self._stage is ReasoningState.REASONING:
            reasoning, text = self._reason(self._trim(text), last=last)
        return reasoning, self._trim(text)

    def _decide(self, text: str, *, last: bool) -> str:
        start = text[:_MAX_SPACE_BEFORE_OPENER].lstrip() + text[_MAX_SPACE_BEFORE_OPENER:]
        if start.startswith(OPENER):
            self._stage, self._after_marker = ReasoningState.REASONING, True
            return start.removeprefix(OPENER)
        if OPENER.startswith(start) and not last:
            self._held = text
            return ""
        self._stage = ReasoningState.ANSWERING
        return text

    def _reason(self, text: str, *, last: bool) -> tuple[str, str]:
        reasoning, closer, rest = text.partition(CLOSER)
        if closer:
            self._stage, self._after_marker = ReasoningState.ANSWERING, True
        elif not last:
            reasoning, self._held = split_before_partial(text, [CLOSER])
        return reasoning, rest

    def _trim(self, text: str) -> str:
        if self._after_marker:
            text = text.lstrip("\n")
            self._after_marker = not text
        return text
