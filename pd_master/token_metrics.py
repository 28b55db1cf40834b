"""The metrics that change with every token. prometheus-client's own take locks, which the one event loop can spare."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString


class TokenMetrics(Collector):
    def __init__(self, bounds_s: list[float]) -> None:
        self.generated = 0
        self.accepted = 0
        self._bounds_s = [*bounds_s, float("inf")]
        self._gaps = [0] * len(self._bounds_s)
        self._gaps_s = 0.0

    def add_gap(self, gap_s: float) -> None:
        self._gaps[bisect_left(self._bounds_s, gap_s)] += 1
        self._gaps_s += gap_s

    def collect(self) -> Iterator[Metric]:
        yield CounterMetricFamily("baton_tokens_generated", "Tokens of answers.", self.generated)
        yield CounterMetricFamily("baton_tokens_accepted", "Guesses that were right, and saved a step.", self.accepted)
        buckets = list(zip(map(floatToGoString, self._bounds_s), accumulate(self._gaps), strict=True))
        name, description = "baton_inter_token_latency_seconds", "Between two tokens of one answer."
        yield HistogramMetricFamily(name, description, buckets, self._gaps_s)
