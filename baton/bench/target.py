"""A server under test, and the timing of one request to it."""

from array import array
from collections.abc import Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from itertools import pairwise
from time import perf_counter
from typing import Any

from baton import BatonError
from baton.bench.workload import PROMPT_FORMS, BenchRequest
from baton.client.api_client import ApiClient

_NOT_THE_PROMPTS_FAULT = 401, 403, 429, 503  # after these, another form of prompt would not help
_WARM_UP = BenchRequest(0, 32, 8)


@dataclass(slots=True)
class BenchRequestResult:
    request: BenchRequest
    send_lag_s: float = 0.0  # how far behind schedule the request was sent
    times_s: "array[float]" = field(default_factory=lambda: array("d"))  # from the send to each chunk with text
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    error: BatonError | None = None

    @property
    def gaps_s(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.times_s)]


class BenchTarget:
    def __init__(self, name: str, server: ApiClient, extra_body: Mapping[str, Any], idle_timeout_s: float) -> None:
        self.name = name
        self.server = server
        self.extra_body = extra_body
        self.model: str | None = None
        self.form = PROMPT_FORMS[0]
        self._idle_timeout_s = idle_timeout_s

    async def warm_up(self, model: str | None) -> None:
        """Finds the model's name, and the first of `PROMPT_FORMS` that the server accepts."""
        self.model = model or await self._first_model()
        refusals = []
        for self.form in PROMPT_FORMS:
            if (error := (await self.send(_WARM_UP, self.form.warm_up_prompt())).error) is None:
                return
            refusals.append(error)
            if error.status in _NOT_THE_PROMPTS_FAULT:
                break
        clearest = next((each for each in reversed(refusals) if each.status != 404), refusals[0])
        raise BatonError(f"{self.server.url} refused a first request: {clearest}")

    async def send(self, request: BenchRequest, prompt: Mapping[str, Any]) -> BenchRequestResult:
        options = {"model": self.model, "max_tokens": request.output_tokens, "temperature": 0, "ignore_eos": True}
        timing, sent_at, usage, finished = BenchRequestResult(request), perf_counter(), None, False
        try:
            body = {**options, **prompt, **self.extra_body}
            async with aclosing(self.server.events(self.form.path, body, self._idle_timeout_s)) as chunks:
                async for chunk in chunks:
                    usage = chunk.get("usage") or usage
                    for choice in (chunk.get("choices") or [])[:1]:
                        finished = finished or bool(choice.get("finish_reason"))
                        if _has_text(choice) or (not timing.times_s and (finished or "delta" not in choice)):
                            timing.times_s.append(perf_counter() - sent_at)
            if not finished:
                raise BatonError("The answer broke off, or was not a stream.")
            timing.prompt_tokens = int(usage["prompt_tokens"]) if usage else request.prompt_tokens
            timing.cached_tokens = int(((usage or {}).get("prompt_tokens_details") or {}).get("cached_tokens") or 0)
            timing.output_tokens = int(usage["completion_tokens"]) if usage else len(timing.times_s)
        except BatonError as error:
            timing.error = error.with_traceback(None)
        except (AttributeError, KeyError, TypeError, ValueError):
            timing.error = BatonError("A streamed chunk was not in OpenAI's format.")
        return timing

    async def _first_model(self) -> str:
        try:
            return str((await self.server.get("/v1/models"))["data"][0]["id"])
        except (KeyError, IndexError, TypeError) as error:
            raise BatonError(f"{self.server.url} lists no model; name one as MODEL.") from error


def _has_text(choice: Mapping[str, Any]) -> bool:
    delta = choice.get("delta") or {}
    return any([choice.get("text"), *(delta.get(name) for name in ("content", "reasoning_content", "reasoning"))])
