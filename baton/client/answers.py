"""Streams one request: yields the pieces of its text as they arrive, and then its `Result`."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from time import perf_counter

from baton.client.api_client import ApiClient
from baton.client.errors import TransientError
from baton.client.options import ClientApiCall
from baton.client.results import Result


async def stream_request(server: ApiClient, model: str | None, request: ClientApiCall) -> AsyncGenerator[str | Result]:
    texts, reasoning_parts, token_ids = list[str](), list[str](), list[int]()
    sent_at, ttft_s, finish_reason, usage = perf_counter(), None, None, None
    body = {**request.body, "model": model, "return_token_ids": True}
    async with aclosing(server.resumed_events(request.path, body)) as chunks:
        async for chunk in chunks:
            usage = chunk.get("usage") or usage
            for choice in chunk.get("choices") or []:
                delta = choice.get("delta") or {}
                token_ids += choice.get("token_ids") or []
                reasoning_parts.append(delta.get("reasoning_content") or "")
                finish_reason = choice.get("finish_reason") or finish_reason
                text = choice.get("text") or delta.get("content")
                if ttft_s is None and (token_ids or text or finish_reason):
                    ttft_s = perf_counter() - sent_at
                if text:
                    texts.append(text)
                    yield text
    if not (finish_reason and usage and ttft_s):
        raise TransientError(f"The answer from {server.url} broke off.")
    latency_s = perf_counter() - sent_at
    yield Result(
        text="".join(texts),
        reasoning="".join(reasoning_parts),
        token_ids=token_ids,
        prompt_tokens=usage["prompt_tokens"],
        cached_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
        completion_tokens=usage["completion_tokens"],
        finish_reason=finish_reason,
        ttft_s=ttft_s,
        latency_s=latency_s,
        tokens_per_second=usage["completion_tokens"] / latency_s,
    )


async def final_result(items: AsyncGenerator[str | Result]) -> Result:
    (result,) = [item async for item in items if isinstance(item, Result)]
    return result
