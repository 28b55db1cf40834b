"""Hears of each request's start, tokens and end, and tells the metrics, the log and the live page."""

import logging

from baton_common.scheduling.slo import SloLimits
from pd_master.observability.latency_history import LatencyHistory
from pd_master.observability.metrics import Metrics
from pd_master.observability.recent_requests import RecentRequests
from pd_master.observability.request_trace import RequestTrace

log = logging.getLogger("baton.requests")


class RequestMonitor:
    def __init__(self, metrics: Metrics, limits: SloLimits) -> None:
        self.metrics = metrics
        self.limits = limits
        self.history = LatencyHistory()
        self.recent = RecentRequests()

    def begin(self, trace: RequestTrace) -> None:
        self.metrics.requests.inc()
        self.recent.begin(trace)

    def add_token(self, trace: RequestTrace, choice: int, at: float, *, from_draft: bool = False) -> None:
        ttft_s = at - trace.arrived_at if trace.first_token_at is None else None
        gap_s = trace.add_token(choice, at)
        self.history.add_token(ttft_s, gap_s, at)
        self.metrics.tokens.generated += 1
        if gap_s is not None:
            self.metrics.tokens.add_gap(gap_s)
        if ttft_s is not None:
            self.metrics.time_to_first_token.observe(ttft_s)
        if from_draft:
            trace.early_tokens += 1
            self.metrics.tokens.accepted += 1
            self.history.add_early_token(at)

    def end(self, trace: RequestTrace, now: float) -> None:
        trace.ended_at = now
        within_limits = trace.within(self.limits)
        self.metrics.count_end(trace, within_limits)
        self.history.add_verdict(within_limits, now)
        self.history.add_prompt(trace.prompt_tokens or 0, trace.cached_tokens, now)
        self.recent.end(trace, within_limits)
        log.info(trace.fields())
