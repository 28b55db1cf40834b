"""The requests of a load: their arrival times, their lengths and their random prompts."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

# Each of these words is one token in the usual vocabularies.
_WORDS = (
    "time year people way day man thing woman life child world school state family group country problem hand part "
    "place case week company system program question work number night point home water room mother area money story "
    "fact month book eye job word side kind head house friend hour game line end law car city name team idea body"
)


@dataclass(frozen=True, slots=True)
class BenchRequest:
    at_s: float
    prompt_tokens: int
    output_tokens: int
    blocks: tuple[int, ...] = ()  # ids of the blocks that begin the prompt; blocks with equal ids have equal tokens
    block_tokens: int = 0

    def shortened(self, divisor: int) -> "BenchRequest":
        """Divides the lengths. An output of two or more tokens keeps at least two, so that it still has an ITL."""
        return replace(
            self,
            prompt_tokens=max(1, self.prompt_tokens // divisor),
            output_tokens=max(min(2, self.output_tokens), self.output_tokens // divisor),
            block_tokens=max(1, self.block_tokens // divisor),
        )


def poisson(requests: list[BenchRequest], rate: float, seed: int) -> list[BenchRequest]:
    rng = random.Random(seed)
    times = accumulate((rng.expovariate(1) for _ in requests[1:]), initial=0.0)
    return at_rate([replace(request, at_s=at_s) for request, at_s in zip(requests, times, strict=True)], rate)


def at_rate(requests: list[BenchRequest], rate: float | None) -> list[BenchRequest]:
    """Shifts the first arrival to time 0, and scales the arrival times so that their mean rate is `rate`."""
    first_s, span_s = requests[0].at_s, requests[-1].at_s - requests[0].at_s
    stretch = len(requests) / rate / span_s if rate and span_s else 1.0
    return [replace(request, at_s=(request.at_s - first_s) * stretch) for request in requests]


@dataclass(frozen=True)
class RandomPromptStyle:
    """One way to write a random prompt of a given length. Not every server accepts token ids."""

    name: str
    vocabulary: Sequence[int] | Sequence[str]
    path: str = "/v1/completions"

    def prompt_for(self, request: BenchRequest, salt: str) -> dict[str, Any]:
        """The prompt's fields in a request body. `salt` seeds the shared blocks, so that no cache spans two runs."""
        tokens: list[Any] = []
        for block in request.blocks[: -(-request.prompt_tokens // max(1, request.block_tokens))]:
            tokens += random.Random(f"{salt} {block}").choices(self.vocabulary, k=request.block_tokens)
        tokens += random.choices(self.vocabulary, k=max(0, request.prompt_tokens - len(tokens)))
        return self._fields(tokens[: request.prompt_tokens])

    def warm_up_prompt(self) -> dict[str, Any]:
        """A short prompt that ends in the highest token id, so a model with a smaller vocabulary refuses it."""
        return self._fields([*random.choices(self.vocabulary, k=31), self.vocabulary[-1]])

    def _fields(self, tokens: list[Any]) -> dict[str, Any]:
        prompt = " ".join(tokens) if isinstance(tokens[0], str) else tokens
        return {"messages": [{"role": "user", "content": prompt}]} if "chat" in self.path else {"prompt": prompt}


# The forms that control a prompt's token count most exactly come first.
PROMPT_FORMS = (
    RandomPromptStyle("token ids", range(1000, 32000)),
    RandomPromptStyle("low token ids", range(3, 256)),
    RandomPromptStyle("words", _WORDS.split()),
    RandomPromptStyle("chat words", _WORDS.split(), "/v1/chat/completions"),
)
