"""Records each request's start, tokens and end in the metrics, the request log, the spans and the live page's data."""

import logging
from typing import TYPE_CHECKING

from baton_common.scheduling.slo import SloLimits
from pd_master.observability.latency_history import LatencyHistory
from pd_master.observability.metrics import Metrics
from pd_master.observability.recent_requests import RecentRequests
from pd_master.observability.request_trace import RequestTrace

if TYPE_CHECKING:  # it needs an extra
    from pd_master.observability.spans import RequestSpanExporter

logger = logging.getLogger("baton.requests")


class RequestStatsRecorder:
    def __init__(self, metrics: Metrics, limits: SloLimits, spans: "RequestSpanExporter | None" = None) -> None:
        self._spans = spans
        self.metrics = metrics
        self.limits = limits
        self.history = LatencyHistory()
        self.recent = RecentRequests()

    def begin(self, trace: RequestTrace) -> None:
        self.metrics.requests.inc()
        self.recent.begin(trace)

    def add_token(self, trace: RequestTrace, choice: int, at: float, *, from_draft: bool = False) -> None:
        ttft_s = at - trace.arrived_at if trace.first_token_at is None else None
        itl_s = trace.add_token(choice, at)
        self.history.add_token(ttft_s, itl_s, at)
        self.metrics.tokens.generated += 1
        if itl_s is not None:
            self.metrics.tokens.add_itl(itl_s)
        if ttft_s is not None:
            self.metrics.ttft.observe(ttft_s)
        if from_draft:
            trace.accepted_tokens += 1
            self.metrics.tokens.accepted += 1
            self.history.add_accepted_token(at)

    def end(self, trace: RequestTrace, now: float) -> None:
        trace.ended_at = now
        met_slo = trace.meets_slo(self.limits)
        self.metrics.count_end(trace, met_slo)
        self.history.add_slo_result(met_slo, now)
        if trace.generates:
            self.history.add_prompt(trace.prompt_tokens or 0, trace.cached_tokens, now)
        self.recent.end(trace, met_slo)
        logger.info(trace.fields())
        if self._spans:
            self._spans.export(trace, now)
