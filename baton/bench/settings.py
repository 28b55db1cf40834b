"""The flags that describe a load, and the requests that they stand for."""

import math
from dataclasses import asdict, dataclass
from pathlib import Path

from baton.bench.traces import read_trace
from baton.bench.workload import BenchRequest, at_rate, poisson
from baton_common.errors import SetupError
from baton_common.settings import setting

_DEFAULT_REQUESTS, _DEFAULT_PROMPT_TOKENS, _DEFAULT_OUTPUT_TOKENS = 16, 128, 64


@dataclass(frozen=True)
class TrafficSettings:
    requests: int | None = setting(None, "How many to send. Default: 16, or all of a trace.", min=1)
    prompt_tokens: int | None = setting(None, "Tokens in each prompt. Default: 128.", min=1)
    output_tokens: int | None = setting(None, "Output tokens of each request. Default: 64.", min=1)
    rate: list[str] | None = setting(
        None, "Requests a second; several give a curve. Default: all at once, or a trace's times.", metavar="R[,R...]"
    )
    trace: Path | None = setting(None, "Replay this file: Azure's CSV or Mooncake's JSON Lines.", metavar="FILE")
    skip: int = setting(0, "Leave out this many of the trace's first requests.", min=0)
    length_divisor: int = setting(1, "Divide the trace's lengths by this.", min=1)
    seed: int = setting(0, "Seed of the Poisson arrivals. The prompts differ in every run.")

    def loads(self) -> dict[float | None, list[BenchRequest]]:
        """The requests to send at each rate. Without --rate, the only key is None."""
        rates = self._rates()
        if self.trace is not None:
            requests = self._traced(self.trace)
            if rates and len(requests) > 1 and requests[0].at_s == requests[-1].at_s:
                raise SetupError("These requests of the trace all came at once, so they have no rate to change.")
            return {rate: at_rate(requests, rate) for rate in rates} or {None: at_rate(requests, None)}
        if self.skip or self.length_divisor > 1:
            raise SetupError("--skip and --length-divisor need --trace.")
        requests = [BenchRequest(0, *self._lengths())] * (self.requests or _DEFAULT_REQUESTS)
        return {rate: poisson(requests, rate, self.seed) for rate in rates} or {None: requests}

    def describe(self) -> dict[str, object]:
        """These settings for the JSON report, with the defaults filled in."""
        lengths = {} if self.trace else dict(zip(("prompt_tokens", "output_tokens"), self._lengths(), strict=True))
        requests = self.requests or (None if self.trace else _DEFAULT_REQUESTS)
        return {**asdict(self), **lengths, "requests": requests, "rate": self._rates()}

    def _lengths(self) -> tuple[int, int]:
        return self.prompt_tokens or _DEFAULT_PROMPT_TOKENS, self.output_tokens or _DEFAULT_OUTPUT_TOKENS

    def _traced(self, trace: Path) -> list[BenchRequest]:
        if self.prompt_tokens or self.output_tokens:
            raise SetupError("A trace has its own lengths; use --length-divisor, not --prompt-tokens/--output-tokens.")
        requests, needed = read_trace(trace), self.skip + (self.requests or 1)
        if len(requests) < needed:
            raise SetupError(f"{trace} has {len(requests)} requests, and {needed} are needed.")
        return [request.shortened(self.length_divisor) for request in requests[self.skip :][: self.requests]]

    def _rates(self) -> list[float]:
        texts = [text for given in self.rate or [] for text in given.split(",")]
        try:
            if all(0 < float(text) < math.inf for text in texts):
                return sorted(set(map(float, texts)))
        except ValueError:
            pass
        raise SetupError(f"--rate takes numbers above 0, such as 0.5,1,2, not {','.join(texts)!r:.100}.")


@dataclass(frozen=True)
class BenchLoadSettings(TrafficSettings):
    concurrency: int | None = setting(None, "Keep this many requests running, in place of a rate.", min=1)
    rounds: int = setting(1, "Times to send the load. The servers take turns.", min=1)

    def loads(self) -> dict[float | None, list[BenchRequest]]:
        if self.concurrency and (self.rate or self.trace):
            raise SetupError("--concurrency sets the pace itself, so it does not go with --rate or --trace.")
        return super().loads()
