"""When requests are sent, and how long they are."""

import random
from dataclasses import dataclass, replace
from itertools import accumulate


@dataclass(frozen=True, slots=True)
class BenchRequest:
    at_s: float
    prompt_tokens: int
    output_tokens: int
    blocks: tuple[int, ...] = ()  # the prompt begins with these, and equal numbers stand for equal tokens
    block_tokens: int = 0

    def shortened(self, divisor: int) -> "BenchRequest":
        """An answer that had a gap between tokens keeps one."""
        return replace(
            self,
            prompt_tokens=max(1, self.prompt_tokens // divisor),
            output_tokens=max(min(2, self.output_tokens), self.output_tokens // divisor),
            block_tokens=max(1, self.block_tokens // divisor),
        )


def poisson(requests: list[BenchRequest], rate: float, seed: int) -> list[BenchRequest]:
    chance = random.Random(seed)
    times = accumulate((chance.expovariate(1) for _ in requests[1:]), initial=0.0)
    return at_rate([replace(request, at_s=at_s) for request, at_s in zip(requests, times, strict=True)], rate)


def at_rate(requests: list[BenchRequest], rate: float | None) -> list[BenchRequest]:
    """Starts them at 0, and stretches their times so that they take as long as that rate would."""
    first_s, span_s = requests[0].at_s, requests[-1].at_s - requests[0].at_s
    stretch = len(requests) / rate / span_s if rate and span_s else 1.0
    return [replace(request, at_s=(request.at_s - first_s) * stretch) for request in requests]
