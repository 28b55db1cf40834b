import pytest

from baton_common.protocol.messages import AttemptStarted, KvTransferStatus, SampledToken
from baton_common.scheduling.slo import SloLimits
from pd_master.observability.latency_history import SLOT_S, SLOTS, LatencyHistory
from pd_master.observability.recent_requests import MAX_REQUESTS, RecentRequests
from pd_master.observability.request_trace import RequestTrace
from pd_master.scheduling.generation import GenerationTimeline
from tests.support.master import Master


def trace(*token_times, outcome="length", ended_at=None, **fields):
    made = RequestTrace("id", None, "/", 0, outcome, **{"prompt_tokens": 1, **fields})
    for at in token_times:
        made.add_token(0, at)
    made.ended_at = ended_at or max(token_times, default=0)
    return made


@pytest.mark.parametrize(
    ("request_", "verdict"),
    [
        (trace(1, 1.2, 1.4), True),
        (trace(3), False),
        (trace(1, 1.1, 1.5), False),
        (trace(1, outcome="error"), False),
        (trace(outcome="rejected", error_code="queue_full", prompt_tokens=None), False),
        (trace(outcome="rejected", error_code="invalid_json", prompt_tokens=None), None),
        (trace(1, outcome="disconnected", ended_at=9), None),
        (trace(outcome="disconnected", ended_at=9), False),
    ],
)
def test_which_requests_meet_the_slo(request_, verdict):
    assert request_.meets_slo(SloLimits(2, 0.3)) is verdict


def test_percentiles_are_near_the_truth_and_old_slots_are_forgotten():
    history = LatencyHistory()
    history.add_token(9.0, None, at=0)
    for milliseconds in range(1, 1001):
        history.add_token(None, milliseconds / 1000, at=100)
    described = history.describe(now=100)
    assert described["last_minute"]["itl_s"] == pytest.approx({"p50": 0.5, "p90": 0.9, "p99": 0.99}, rel=0.02)
    assert described["last_minute"]["ttft_s"] is None
    assert described["slots"][-1 - 100 // SLOT_S]["ttft_s"]["p50"] == pytest.approx(9, rel=0.02)
    assert sum(slot["tokens"] for slot in history.describe(now=SLOT_S * SLOTS)["slots"]) == 1000


def test_a_long_request_stays_listed_while_many_come_and_go():
    recent = RecentRequests()
    recent.begin(trace())
    for each in [trace(1) for _ in range(100)]:
        recent.begin(each)
        recent.end(each, met_slo=True)
    assert sorted(each["outcome"] for each in recent.describe(5)) == ["length"] * MAX_REQUESTS + ["running"]


def test_a_request_is_running_only_while_a_node_works_on_one_of_its_prompts():
    def state():
        return recent.describe(0)[0]["state"]

    master, recent = Master(), RecentRequests()
    recent.begin(request := trace(prompt_tokens=None))
    assert state() == "queued"

    prefill, decode = master.join("prefill"), master.join("decode")
    _, second = request.generations = [master.submit(), master.submit()]
    request.prompt_tokens = 6
    assert state() == "queued"
    master.on_report(prefill, AttemptStarted(second.attempt, 0), SampledToken(second.attempt, 3, 42))
    assert state() == "running"

    master.dispatcher.cancel(request.generations[:1])
    master.on_report(decode, KvTransferStatus(second.attempt, "busy"))
    assert state() == "queued"
    master.dispatcher.pause([second])
    assert state() == "paused"
    master.on_report(decode)
    master.dispatcher.resume([second])
    master.dispatcher.leave(decode)
    assert state() == "failover"
    recent.end(request, met_slo=None)
    assert state() is None


def test_a_failover_begins_at_the_last_token_and_a_timeline_is_bounded():
    timeline = GenerationTimeline(0)
    for at in (1, 2, 3):
        timeline.enter("decode", "a", at)
    timeline.fail_over()
    timeline.enter("decode", "b", 20)
    assert timeline.marks == [("queue", None, 0), ("decode", "a", 1), ("failover", None, 3), ("decode", "b", 20)]
    for at in range(21, 1000):
        timeline.enter("decode", str(at), at)
    assert (len(timeline.marks), timeline.marks[-1].node) == (64, "999")
