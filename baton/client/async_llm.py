"""The Python API for asyncio. The blocking `LLM` is a thin wrapper around it."""

import asyncio
import os
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from contextlib import aclosing, suppress
from functools import partial
from typing import Any, Literal, Self, Unpack, overload

from baton.client.answers import final_result, stream_request
from baton.client.api_client import ApiClient
from baton.client.batches import ClientRetrier, run_all
from baton.client.errors import BatonError
from baton.client.local import LocalCluster
from baton.client.options import ClientApiCall, Messages, Options, Prompt, chat_request, completion_request, request_for
from baton.client.results import ClientStatsCollector, Result, Stats


class AsyncStream:
    """An answer's text, piece by piece. Closing or dropping it stops the answer."""

    def __init__(self, items: AsyncGenerator[str | Result]) -> None:
        self._items = items
        self._result: Result | None = None
        self._reading = asyncio.Lock()  # a read that was interrupted may still be unwinding when it is closed

    @property
    def result(self) -> Result:
        if self._result is None:
            raise BatonError("A stream has a result only once it has been read to its end.")
        return self._result

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        async with self._reading:
            async for item in self._items:
                if isinstance(item, str):
                    return item
                self._result = item
        raise StopAsyncIteration

    async def aclose(self) -> None:
        async with self._reading:
            await self._items.aclose()


class AsyncLLM:
    """`LLM` for asyncio. Creating it does not wait for the cluster; `async with` or the first call does."""

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        prefill: int | None = None,
        decode: int | None = None,
        unified: int | None = None,
        url: str | None = None,
        api_key: str | None = None,
        tls_ca: str | os.PathLike[str] | None = None,
        **flags: object,
    ) -> None:
        flags = {"prefill": prefill, "decode": decode, "unified": unified, **flags}
        given = [name for name, value in flags.items() if value is not None and value is not False]
        if url is not None and given:
            raise BatonError(f"{given[0]} is for a cluster that is started here, and not for one at a URL.")
        self._connect = partial(ApiClient, api_key=api_key, tls_ca=tls_ca)
        self._server = None if url is None else self._connect(url)
        self._model = None if url is None or model is None else os.fspath(model)
        self._cluster = LocalCluster(model, {**flags, "api_key": api_key, "tls_ca": tls_ca}) if url is None else None
        self._collector = ClientStatsCollector()
        self._backend: str | None = None
        self._shut_down = False

    @property
    def url(self) -> str:
        """The master's URL, which also serves the live page."""
        if self._server is None:
            raise BatonError("The cluster has no URL until it has started.")
        return self._server.url

    async def __aenter__(self) -> Self:
        try:
            await (await self._client()).get("/v1/models")
            await self._fetch_backend()
        except BaseException:
            self._stop()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.shutdown()

    async def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Result:
        return await final_result(self._items(completion_request(prompt, options)))

    async def chat(self, messages: str | Messages, **options: Unpack[Options]) -> Result:
        return await final_result(self._items(chat_request(messages, options)))

    def stream(self, prompt: Prompt | Messages, **options: Unpack[Options]) -> AsyncStream:
        return AsyncStream(self._items(request_for(prompt, options)))

    @overload
    async def generate_batch(
        self, prompts: Iterable[Prompt | Messages], *, return_errors: Literal[False] = False, **options: Unpack[Options]
    ) -> list[Result]: ...

    @overload
    async def generate_batch(
        self, prompts: Iterable[Prompt | Messages], *, return_errors: Literal[True], **options: Unpack[Options]
    ) -> list[Result | BatonError]: ...

    async def generate_batch(
        self, prompts: Iterable[Prompt | Messages], *, return_errors: bool = False, **options: Unpack[Options]
    ) -> Sequence[Result | BatonError]:
        if isinstance(prompts, str):
            raise TypeError("generate_batch takes a list of prompts")
        requests = [request_for(prompt, options) for prompt in prompts]
        outcomes: dict[int, Result | BatonError] = {}

        async def attempt(request: ClientApiCall) -> Result:
            result = await final_result(stream_request(await self._client(), self._model, request))
            self._collector.add(result)
            return result

        def on_end(index: int, outcome: Result | BatonError) -> None:
            outcomes[index] = outcome
            if isinstance(outcome, BatonError):
                self._collector.failed += 1
                if not return_errors:
                    raise BatonError(f"Prompt {index}: {outcome}", outcome.status, outcome.code) from outcome

        await run_all((partial(attempt, request) for request in requests), ClientRetrier(), on_end)
        return [outcomes[index] for index in range(len(requests))]

    async def embed(
        self,
        texts: Iterable[str],
        *,
        model: str | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
    ) -> list[list[float]]:
        if isinstance(texts, str):
            raise TypeError("embed takes a list of texts")
        if not (texts := list(texts)):
            return []
        body = {"input": texts, "prompt_name": prompt_name, "dimensions": dimensions}
        return [each["embedding"] for each in (await self._pool("/v1/embeddings", body, model, truncate))["data"]]

    async def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        model: str | None = None,
        top_n: int | None = None,
        truncate: bool = False,
    ) -> list[tuple[int, float]]:
        if isinstance(documents, str):
            raise TypeError("rerank takes a list of documents")
        if not (documents := list(documents)):
            return []
        body = {"query": query, "documents": documents, "top_n": top_n, "return_documents": False}
        results = (await self._pool("/v1/rerank", body, model, truncate))["results"]
        return [(each["index"], each["relevance_score"]) for each in results]

    async def get_stats(self) -> Stats:
        await self._fetch_backend()
        return await asyncio.to_thread(self._stats)

    async def shutdown(self) -> None:
        await asyncio.to_thread(self._stop)

    # These two block. `LLM` calls them itself, since no thread can be started while Python exits.

    def _stats(self) -> Stats:
        return self._collector.stats(self._cluster.memory.sample() if self._cluster else None, self._backend)

    def _stop(self) -> None:
        self._shut_down = True
        if self._server is not None:
            self._server.resume_timeout_s = 0
        if self._cluster is not None:
            self._cluster.stop()

    async def _client(self) -> ApiClient:
        if self._shut_down:
            raise BatonError("This LLM has been shut down.")
        if self._server is None:
            assert self._cluster is not None
            self._server = self._connect(await asyncio.wrap_future(self._cluster.url))
        return self._server

    async def _pool(self, path: str, body: Mapping[str, object], model: str | None, truncate: bool) -> Any:
        common = {"model": model or self._model, "truncate_prompt_tokens": -1 if truncate else None}
        reply = await (await self._client()).post(path, {**body, **common})
        if reply.error:
            raise reply.error
        return reply.body

    async def _fetch_backend(self) -> None:
        if self._server is not None and self._backend is None and not self._shut_down:
            with suppress(BatonError):  # the server need not be Baton's
                self._backend = (await self._server.get("/cluster")).get("backend")

    async def _items(self, request: ClientApiCall) -> AsyncGenerator[str | Result]:
        try:
            async with aclosing(stream_request(await self._client(), self._model, request)) as items:
                async for item in items:
                    if isinstance(item, Result):
                        self._collector.add(item)
                    yield item
        except BatonError as error:
            self._collector.failed += error.code != "queue_full"
            raise
