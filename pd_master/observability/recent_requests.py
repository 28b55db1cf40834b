"""The latest requests, running or ended, each with its timeline."""

from collections import deque
from itertools import count, islice, pairwise
from typing import Any

from pd_master.observability.request_trace import RequestTrace
from pd_master.scheduling.generation import DispatchState, TimelineEntry
from pd_master.scheduling.phases import DispatchPhase

MAX_REQUESTS = 25  # this many running requests are listed, and as many that have ended
_STATES = "running", "failover", "queued", "paused"  # a request shows the first state that any of its prompts is in


class RecentRequests:
    def __init__(self) -> None:
        self._numbers = count()
        self._running: dict[RequestTrace, int] = {}  # each with its serial number
        # Only the description of an ended request is kept, since its trace would keep all its tokens in memory.
        self._ended: deque[tuple[float, dict[str, Any]]] = deque(maxlen=MAX_REQUESTS)

    def begin(self, trace: RequestTrace) -> None:
        self._running[trace] = next(self._numbers)

    def end(self, trace: RequestTrace, met_slo: bool | None) -> None:
        assert trace.ended_at is not None
        ending = {"outcome": trace.outcome, "error": trace.error_code, "within_limits": met_slo}
        description = _describe(trace, self._running.pop(trace), trace.ended_at)
        self._ended.append((trace.arrived_at, description | ending | {"state": None}))

    def describe(self, now: float, tenant: str | None = None) -> list[dict[str, Any]]:
        """Lists all requests, or one tenant's, newest first. Of many that run it keeps the oldest: the rest wait."""
        oldest = islice((each for each in self._running.items() if tenant in (None, each[0].tenant)), MAX_REQUESTS)
        ended = [entry for entry in self._ended if tenant in (None, entry[1]["key"])]
        running = [(trace.arrived_at, _describe(trace, number, now)) for trace, number in oldest]
        entries = sorted([*running, *ended], key=lambda entry: -entry[0])
        return [{**description, "age_s": round(now - arrived_at, 3)} for arrived_at, description in entries]


def _describe(trace: RequestTrace, number: int, until: float) -> dict[str, Any]:
    """A request with several prompts shows the first one's timeline. The queue stage includes tokenization."""
    later = trace.generations[0].timeline.marks[1:] if trace.generations else []
    marks = [TimelineEntry("queue", None, trace.arrived_at), *later, TimelineEntry("queue", None, until)]
    return {
        "number": number,
        "id": trace.request_id,
        "key": trace.tenant or None,
        "route": trace.route,
        "outcome": "running",
        "state": _request_state(trace),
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


def _request_state(trace: RequestTrace) -> str:
    if trace.prompt_tokens is None:  # its body is still being received or tokenized
        return "queued"
    states = (_prompt_state(each) for each in trace.generations if each.phase is not DispatchPhase.ENDED)
    return min(states, key=_STATES.index, default="running")


def _prompt_state(generation: DispatchState) -> str:
    """Needs both sources: the phase misses a wait in a node's own queue, and the timeline misses a requeue."""
    stage = generation.timeline.marks[-1].stage
    if generation.phase is DispatchPhase.PAUSED:
        return "paused"
    if stage == "failover":
        return "failover"
    return "queued" if stage == "queue" or generation.phase is DispatchPhase.QUEUED else "running"
