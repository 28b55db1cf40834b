"""Splits the reasoning at the start of an answer from the rest, as the text arrives."""

from enum import Enum, auto

from pd_master.text.stops import split_before_partial

OPENER, CLOSER = "<think>", "</think>"
_MAX_SPACE_BEFORE_OPENER = 16


class Stage(Enum):
    UNDECIDED = auto()  # the answer may yet begin with the opener
    OPENED = auto()  # the prompt ends with the opener
    REASONING = auto()
    ANSWERING = auto()


def stage_after(prompt: str, begun: str) -> Stage:
    """Where a prompt leaves off. `begun` is what the client has written of the answer, its reasoning first."""
    if prompt.rstrip().endswith(OPENER):
        return Stage.OPENED
    if not begun.strip():
        return Stage.UNDECIDED
    # The opener may be the template's or the client's. One in an earlier message, or in mid-answer, opens nothing.
    _, opener, thought = prompt.rpartition(OPENER)
    is_all = "".join(thought.split()) == "".join(begun.split()).removeprefix(OPENER)
    return Stage.REASONING if opener and is_all and CLOSER not in thought else Stage.ANSWERING


class ReasoningSplitter:
    """It drops the two markers, and the line breaks that follow each."""

    def __init__(self, stage: Stage) -> None:
        self._stage = Stage.REASONING if stage is Stage.OPENED else stage
        self._held = ""
        self._after_marker = stage is Stage.OPENED

    def add(self, text: str, *, last: bool) -> tuple[str, str]:
        """The reasoning and the other text that are now certain."""
        text, self._held, reasoning = self._held + text, "", ""
        if self._stage is Stage.UNDECIDED:
            text = self._decide(text, last=last)
        if self._stage is Stage.REASONING:
            reasoning, text = self._reason(self._trim(text), last=last)
        return reasoning, self._trim(text)

    def _decide(self, text: str, *, last: bool) -> str:
        start = text[:_MAX_SPACE_BEFORE_OPENER].lstrip() + text[_MAX_SPACE_BEFORE_OPENER:]
        if start.startswith(OPENER):
            self._stage, self._after_marker = Stage.REASONING, True
            return start.removeprefix(OPENER)
        if OPENER.startswith(start) and not last:
            self._held = text
            return ""
        self._stage = Stage.ANSWERING
        return text

    def _reason(self, text: str, *, last: bool) -> tuple[str, str]:
        reasoning, closer, rest = text.partition(CLOSER)
        if closer:
            self._stage, self._after_marker = Stage.ANSWERING, True
        elif not last:
            reasoning, self._held = split_before_partial(text, [CLOSER])
        return reasoning, rest

    def _trim(self, text: str) -> str:
        if self._after_marker:
            text = text.lstrip("\n")
            self._after_marker = not text
        return text
