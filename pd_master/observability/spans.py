"""Exports each finished request as OpenTelemetry spans: one for the whole, and one for each stage that it went through.

They are made at the end, from the times that the master records anyway, so no token pays for them. None has any text.
"""

import time
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from yarl import URL

from baton_common.errors import SetupError
from pd_master.observability.request_trace import RequestTrace
from pd_master.scheduling.generation import TimelineEntry

_TIMEOUT_S = 3.0  # of one export, and so the most that a dead collector delays a shutdown
_MAX_PROMPTS = 16  # a request's further prompts get no spans
# The log line's fields that OpenTelemetry has a name for. The others are prefixed with `baton.`.
_CONVENTIONS: Mapping[str, str] = {
    "reply_id": "gen_ai.response.id",
    "model": "gen_ai.request.model",
    "route": "http.route",
    "error": "error.type",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "completion_tokens": "gen_ai.usage.output_tokens",
}


class RequestSpanExporter:
    def __init__(self, endpoint: str) -> None:
        resource = Resource.create({"service.name": "baton"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(_url(endpoint), timeout=_TIMEOUT_S)))
        self._tracer = self._provider.get_tracer("baton")

    def export(self, trace: RequestTrace, now: float) -> None:
        """`now` is the request's end, on the clock of its other times."""
        now_ns = time.time_ns()

        def ns(at: float) -> int:
            return now_ns - round(1e9 * max(0.0, now - at))

        caller = TraceContextTextMapPropagator().extract({"traceparent": trace.traceparent})
        fields: Mapping[str, Any] = trace.fields().values
        attributes = {_CONVENTIONS.get(name, f"baton.{name}"): value for name, value in fields.items()}
        whole = self._tracer.start_span(
            trace.route, caller, SpanKind.SERVER, attributes, start_time=ns(trace.arrived_at)
        )
        if trace.outcome == "error":
            whole.set_status(StatusCode.ERROR)
        parent = set_span_in_context(whole)
        for index, generation in enumerate(trace.generations[:_MAX_PROMPTS]):
            for mark, following in pairwise([*generation.timeline.marks, TimelineEntry("queue", None, now)]):
                stage = self._tracer.start_span(mark.stage, parent, start_time=ns(mark.began_at))
                stage.set_attributes({"baton.prompt": index} | ({"baton.node": mark.node} if mark.node else {}))
                stage.end(ns(following.began_at))
        whole.end(now_ns)

    def close(self) -> None:
        """Sends the spans that are still queued."""
        self._provider.shutdown()


def _url(endpoint: str) -> str:
    try:
        url = URL(endpoint.strip())
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise SetupError("--otlp-traces-endpoint takes the URL of an OTLP/HTTP collector, such as http://host:4318.")
    return str(url.with_path("/v1/traces") if url.path == "/" else url)
