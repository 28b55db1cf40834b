"""The latest requests, running or ended, each with its timeline."""

from collections import deque
from itertools import islice, pairwise
from typing import Any

from pd_master.timeline import Mark
from pd_master.trace import Trace

MAX_REQUESTS = 25  # that run, and as many that have ended


class RecentRequests:
    def __init__(self) -> None:
        self._running: dict[Trace, None] = {}
        # Only described, since a trace holds its request's tokens.
        self._ended: deque[tuple[float, dict[str, Any]]] = deque(maxlen=MAX_REQUESTS)

    def begin(self, trace: Trace) -> None:
        self._running[trace] = None

    def end(self, trace: Trace, within_limits: bool | None) -> None:
        assert trace.ended_at is not None
        del self._running[trace]
        ending = {"outcome": trace.outcome, "error": trace.error_code, "within_limits": within_limits}
        self._ended.append((trace.arrived_at, _describe(trace, trace.ended_at) | ending))

    def describe(self, now: float) -> list[dict[str, Any]]:
        """Newest first. Of many that run it takes the oldest, since the others mostly wait."""
        running = [(trace.arrived_at, _describe(trace, now)) for trace in islice(self._running, MAX_REQUESTS)]
        entries = sorted([*running, *self._ended], key=lambda entry: -entry[0])
        return [{**description, "age_s": round(now - arrived_at, 3)} for arrived_at, description in entries]


def _describe(trace: Trace, until: float) -> dict[str, Any]:
    """Of several prompts, the timeline is the first one's. Its queue includes tokenizing."""
    later = trace.generations[0].timeline.marks[1:] if trace.generations else []
    marks = [Mark("queue", None, trace.arrived_at), *later, Mark("queue", None, until)]
    return {
        "id": trace.request_id,
        "route": trace.route,
        "outcome": "running",
        "error": None,
        "within_limits": None,
        "prompt_tokens": trace.prompt_tokens,
        "completion_tokens": trace.completion_tokens,
        "ttft_s": trace.ttft_s,
        "total_s": until - trace.arrived_at,
        "timeline": [
            {"stage": mark.stage, "node": mark.node, "seconds": following.began_at - mark.began_at}
            for mark, following in pairwise(marks)
        ],
    }
