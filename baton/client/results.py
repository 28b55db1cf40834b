"""The result of one request, and the statistics over all of them."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Result:
    text: str
    reasoning: str  # what a reasoning model thought before it answered
    token_ids: list[int]
    prompt_tokens: int
    cached_tokens: int = 0  # the prompt tokens that came from a prefix cache
    completion_tokens: int
    finish_reason: str  # "stop" or "length"
    ttft_s: float  # from the call to the first token
    latency_s: float  # from the call to the last token
    tokens_per_second: float  # `completion_tokens` divided by `latency_s`


@dataclass(frozen=True, kw_only=True)
class Stats:
    """Statistics of one `LLM` object's requests. The means are over the answered ones, and are 0 before the first."""

    requests: int  # not counting the failed ones
    failed_requests: int
    prompt_tokens: int
    completion_tokens: int
    mean_ttft_s: float
    mean_latency_s: float
    mean_tokens_per_second: float
    peak_memory_bytes: int | None  # of the cluster's processes together; None for a cluster that runs elsewhere
    backend: str | None = None  # the nodes' engine, once the master has named it


class ClientStatsCollector:
    def __init__(self) -> None:
        self.failed = 0
        self._answered = self._prompt_tokens = self._completion_tokens = 0
        self._ttft_s = self._latency_s = self._tokens_per_second = 0.0

    def add(self, result: Result) -> None:
        self._answered += 1
        self._prompt_tokens += result.prompt_tokens
        self._completion_tokens += result.completion_tokens
        self._ttft_s += result.ttft_s
        self._latency_s += result.latency_s
        self._tokens_per_second += result.tokens_per_second

    def stats(self, peak_memory_bytes: int | None, backend: str | None) -> Stats:
        count = max(1, self._answered)
        return Stats(
            requests=self._answered,
            failed_requests=self.failed,
            prompt_tokens=self._prompt_tokens,
            completion_tokens=self._completion_tokens,
            mean_ttft_s=self._ttft_s / count,
            mean_latency_s=self._latency_s / count,
            mean_tokens_per_second=self._tokens_per_second / count,
            peak_memory_bytes=peak_memory_bytes,
            backend=backend,
        )
