"""The blocking Python API. Its calls run on an event loop of its own, so the caller may be inside another."""

import asyncio
import functools
import os
import threading
from collections.abc import Coroutine, Iterable, Sequence
from typing import Any, Literal, Self, TypeVar, Unpack, overload

from baton.client.async_llm import AsyncLLM, AsyncStream
from baton.client.errors import BatonError
from baton.client.options import Messages, Options, Prompt
from baton.client.results import Result, Stats

T = TypeVar("T")


class Stream:
    """An answer's text, piece by piece. Closing or dropping it stops the answer."""

    def __init__(self, inner: AsyncStream) -> None:
        self._inner = inner

    @property
    def result(self) -> Result:
        return self._inner.result

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        try:
            return _wait_for(self._inner.__anext__())
        except StopAsyncIteration:
            raise StopIteration from None

    def close(self) -> None:
        _wait_for(self._inner.aclose())


class LLM:
    """A cluster on this machine, which lives until `shutdown`, or with `url` a client of one that runs already.

    `model`, the counts and `flags` are those of `baton serve`: `kv_tokens=8192` is `--kv-tokens 8192`.
    Any thread may call it, and calls that overlap are batched.
    """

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
        self._inner = AsyncLLM(
            model, prefill=prefill, decode=decode, unified=unified, url=url, api_key=api_key, tls_ca=tls_ca, **flags
        )
        _wait_for(self._inner.__aenter__())

    @property
    def url(self) -> str:
        """The master's URL, which also serves the live page."""
        return self._inner.url

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Result:
        """Continues a text or token ids as they are, by at most 256 tokens unless `max_tokens` is given."""
        return _wait_for(self._inner.generate(prompt, **options))

    def chat(self, messages: str | Messages, **options: Unpack[Options]) -> Result:
        """Answers OpenAI-style messages, or a text as the user's only one."""
        return _wait_for(self._inner.chat(messages, **options))

    def stream(self, prompt: Prompt | Messages, **options: Unpack[Options]) -> Stream:
        """Like `chat` for a list of messages, and like `generate` for anything else."""
        return Stream(self._inner.stream(prompt, **options))

    @overload
    def generate_batch(
        self, prompts: Iterable[Prompt | Messages], *, return_errors: Literal[False] = False, **options: Unpack[Options]
    ) -> list[Result]: ...

    @overload
    def generate_batch(
        self, prompts: Iterable[Prompt | Messages], *, return_errors: Literal[True], **options: Unpack[Options]
    ) -> list[Result | BatonError]: ...

    def generate_batch(
        self, prompts: Iterable[Prompt | Messages], *, return_errors: bool = False, **options: Unpack[Options]
    ) -> Sequence[Result | BatonError]:
        """Answers prompts or lists of messages together, and returns the results in their order.

        The first that fails raises, unless `return_errors` puts each error in its result's place.
        """
        prompts = prompts if isinstance(prompts, str) else list(prompts)  # a generator runs on the caller's thread
        if return_errors:
            return _wait_for(self._inner.generate_batch(prompts, return_errors=True, **options))
        return _wait_for(self._inner.generate_batch(prompts, **options))

    def embed(
        self,
        texts: Iterable[str],
        *,
        model: str | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
    ) -> list[list[float]]:
        """A vector for each of at most 2,048 texts. A text beyond the model's context raises, unless `truncate`."""
        texts = texts if isinstance(texts, str) else list(texts)
        call = self._inner.embed(texts, model=model, prompt_name=prompt_name, dimensions=dimensions, truncate=truncate)
        return _wait_for(call)

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        model: str | None = None,
        top_n: int | None = None,
        truncate: bool = False,
    ) -> list[tuple[int, float]]:
        """Each document's index and its relevance to the query, from 0 to 1, with the most relevant first."""
        documents = documents if isinstance(documents, str) else list(documents)
        return _wait_for(self._inner.rerank(query, documents, model=model, top_n=top_n, truncate=truncate))

    def get_stats(self) -> Stats:
        return self._inner._stats()

    def shutdown(self) -> None:
        """Ends the cluster if it was started here, and with it any running call. It may be called twice."""
        self._inner._stop()


def _wait_for(call: Coroutine[Any, Any, T]) -> T:
    future = asyncio.run_coroutine_threadsafe(call, _loop_of(os.getpid()))
    try:
        return future.result()
    finally:
        future.cancel()  # stops the call if Ctrl-C has interrupted the wait


@functools.cache
def _loop_of(pid: int) -> asyncio.AbstractEventLoop:
    """Each process gets its own event loop, since a fork does not inherit the thread that runs it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="baton", daemon=True).start()
    return loop
