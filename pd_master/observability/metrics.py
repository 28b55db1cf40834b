"""Prometheus metrics of requests. All but a key's and a model's exist from the start. No label is a client's text."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from baton_common.protocol.messages import NodeLoad, RoleName, Transport
from baton_common.scheduling.slo import SloLimits
from pd_master.observability.request_trace import RequestTrace
from pd_master.scheduling import actions

# These buckets span a GPU's step to a CPU's long request. Each bound is at most 1.5 times the one before.
_SECONDS = [round(step * 10.0**power, 6) for power in range(-3, 3) for step in (1, 1.5, 2, 3, 4, 5, 7.5)] + [1000.0]
_TOKENS = [2**power for power in range(21)]
_PER_STEP = [1, 1.25, 1.5, 2, 3, 4, 6, 8, 12, 16]
_OUTCOMES = ("stop", "length", "disconnected", "rejected", "error")


class TokenMetrics(Collector):
    """The metrics that change with every token. They skip prometheus-client's locks, needless on one event loop."""

    def __init__(self, bounds_s: list[float]) -> None:
        self.generated = 0
        self.accepted = 0
        self._bounds_s = [*bounds_s, float("inf")]
        self._itl_counts = [0] * len(self._bounds_s)
        self._itl_sum_s = 0.0

    def add_itl(self, itl_s: float) -> None:
        self._itl_counts[bisect_left(self._bounds_s, itl_s)] += 1
        self._itl_sum_s += itl_s

    def collect(self) -> Iterator[Metric]:
        yield CounterMetricFamily("baton_tokens_generated", "Output tokens.", self.generated)
        yield CounterMetricFamily("baton_tokens_accepted", "Draft tokens that were accepted.", self.accepted)
        buckets = list(zip(map(floatToGoString, self._bounds_s), accumulate(self._itl_counts), strict=True))
        name, description = "baton_inter_token_latency_seconds", "Time between two output tokens of one choice."
        yield HistogramMetricFamily(name, description, buckets, self._itl_sum_s)


class Metrics:
    def __init__(self, limits: SloLimits) -> None:
        self.registry = CollectorRegistry()
        Gauge("baton_ttft_slo_seconds", "The SLO for TTFT.", registry=self.registry).set(limits.ttft_s)
        Gauge("baton_itl_slo_seconds", "The SLO for ITL.", registry=self.registry).set(limits.itl_s)

        self.tokens = TokenMetrics(_SECONDS)
        self.registry.register(self.tokens)
        self.ttft = self._seconds("time_to_first_token", "From a request's arrival to its first token.")
        self._tpot = self._seconds("time_per_output_token", "A request's mean inter-token latency.")
        self._duration = self._seconds("request_duration", "From an accepted request's arrival to its end.")
        self._pooling_duration = self._seconds("pooling_duration", "The same for embedding and rerank requests.")
        self._queue_time = self._seconds("queue_time", "From a request's acceptance to its first step on a node.")
        self._prefill_time = self._seconds("prefill_time", "From a request's first step on a node to its first token.")
        self._transfer_time = self._seconds("kv_transfer", "From the prefiller's token until all KV had arrived.")
        self._prompt_tokens = self._histogram("request_prompt_tokens", "Tokens in a prompt.", _TOKENS)
        self._completion_tokens = self._histogram("request_completion_tokens", "Output tokens of a request.", _TOKENS)
        self._per_step = self._histogram("request_tokens_per_step", "Output tokens per step.", _PER_STEP)

        self.requests = self._counter("requests", "Requests for a completion, embeddings or a ranking.")
        self._ended = self._counter("requests_ended", "Requests by how they ended.", outcome=_OUTCOMES)
        self._slo_results = self._counter("slo_requests", "Requests by SLO result.", result=("met", "missed"))
        self._computed = self._counter("tokens_computed", "Tokens run through the model.", role=get_args(RoleName))
        self._preemptions = self._counter("preemptions", "Sequences that lost their pages to older ones.")
        self._transfers = self._counter("kv_transfers", "Committed KV transfers.", transport=get_args(Transport))
        self._transfer_bytes = self._counter("kv_transfer_bytes", "Bytes of KV in committed transfers.")
        purposes = get_args(actions.CopyPurpose)
        self._copied_bytes = self._counter("kv_copy_bytes", "Bytes of KV copied between caches.", purpose=purposes)
        self._loaded = self._counter("tokens_loaded", "Tokens whose KV came from host memory or disk.")
        self._broken = self._counter("kv_transfer_failures", "Transfers that broke or timed out.")
        self._failovers = self._counter("failovers", "Token logs requeued after the loss of a node.")
        self._migrations = self._counter("moves", "Token logs migrated to another node with their KV.")
        self._local_prefills = self._counter("local_prefills", "Token logs that a decode node prefilled itself.")
        self._switches = self._counter("role_switches", "Changes of a node's role.")
        self._cached = self._counter("cached_tokens", "Tokens of prompts that came from a prefix cache.")
        self._drafted = self._counter("tokens_drafted", "Draft tokens that speculative decoding proposed.")
        self._encoded = self._counter("media_encoded", "Media encoder inputs computed.", role=get_args(RoleName))
        self._key_usage = self._usage("key", "named API key")
        self._model_usage = self._usage("model", "model")

    def count(self, observation: actions.Observation) -> None:
        match observation:
            case actions.TransferObserved(size_bytes, transport):
                if transport is not None:
                    self._transfers.labels(transport).inc()
                    self._transfer_bytes.inc(size_bytes)
            case actions.PrefixCopyObserved(purpose, size_bytes):
                self._copied_bytes.labels(purpose).inc(size_bytes)
            case actions.HandoffBreakObserved():
                self._broken.inc()
            case actions.FailoverObserved():
                self._failovers.inc()
            case actions.MigrationObserved():
                self._migrations.inc()
            case actions.LocalPrefillObserved():
                self._local_prefills.inc()
            case actions.RoleSwitchObserved():
                self._switches.inc()

    def count_work(self, role: RoleName, before: NodeLoad, after: NodeLoad) -> None:
        self._computed.labels(role).inc(max(0, after.tokens_computed - before.tokens_computed))
        self._preemptions.inc(max(0, after.preemptions - before.preemptions))
        self._drafted.inc(max(0, after.tokens_drafted - before.tokens_drafted))
        if after.tokens_loaded > before.tokens_loaded:
            self._loaded.inc(after.tokens_loaded - before.tokens_loaded)
        if after.inputs_encoded > before.inputs_encoded:
            self._encoded.labels(role).inc(after.inputs_encoded - before.inputs_encoded)

    def count_end(self, trace: RequestTrace, met_slo: bool | None) -> None:
        self._ended.labels(trace.outcome).inc()
        tokens = {"prompt": trace.prompt_tokens, "cached": trace.cached_tokens, "completion": trace.completion_tokens}
        for name, (requests, used) in ((trace.tenant, self._key_usage), (trace.model, self._model_usage)):
            if name:
                requests.labels(name, trace.outcome).inc()
                for kind, count in tokens.items():
                    used.labels(name, kind).inc(count or 0)
        if met_slo is not None:
            self._slo_results.labels("met" if met_slo else "missed").inc()
        if trace.prompt_tokens is None:
            return
        if not trace.generates:
            self._pooling_duration.observe(trace.total_s or 0.0)
            return
        self._cached.inc(trace.cached_tokens)
        for histogram, value in (
            (self._duration, trace.total_s),
            (self._queue_time, trace.queue_s),
            (self._prefill_time, trace.prefill_s),
            (self._transfer_time, trace.transfer_s),
            (self._tpot, trace.tpot_s),
            (self._prompt_tokens, trace.prompt_tokens),
            (self._completion_tokens, trace.completion_tokens),
            (self._per_step, trace.tokens_per_step),
        ):
            if value is not None:
                histogram.observe(value)

    def _usage(self, label: str, whose: str) -> tuple[Counter, Counter]:
        requests = self._counter(f"{label}_requests", f"Requests of each {whose}.", **{label: ()}, outcome=())
        return requests, self._counter(f"{label}_tokens", f"Tokens of each {whose}.", **{label: ()}, kind=())

    def _seconds(self, name: str, description: str) -> Histogram:
        return self._histogram(f"{name}_seconds", description, _SECONDS)

    def _histogram(self, name: str, description: str, buckets: list[float] | list[int]) -> Histogram:
        return Histogram(f"baton_{name}", description, buckets=buckets, registry=self.registry)

    def _counter(self, name: str, description: str, **label: tuple[str, ...]) -> Counter:
        counter = Counter(f"baton_{name}", description, label, registry=self.registry)
        for values in label.values():
            for value in values:
                counter.labels(value)
        return counter
