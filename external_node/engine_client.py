"""An engine's server over HTTP, and the ways in which a call to it fails."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager, suppress
from time import monotonic
from typing import Any, Self

import aiohttp
import ujson
from aiohttp.http_exceptions import HttpProcessingError

from baton_common.net.endpoint import Endpoint, explain

_QUOTED_CHARACTERS = 500


class EngineLost(Exception):
    """The engine is gone, and all its work with it."""


class EngineError(Exception):
    """The engine could not do one thing."""

    def __init__(self, reason: str, status: int = 500) -> None:
        super().__init__(reason)
        self.status = status


class RequestRefused(EngineError):
    """The request is at fault."""


class EngineKvFull(EngineError):
    """The engine's KV is full. The leg can be tried again once others have made room."""


class EngineClient:
    def __init__(self, endpoint: Endpoint, api_key: str | None) -> None:
        self.endpoint = endpoint
        self.heard_at = monotonic()
        # Each call dials anew: a connection that was kept may be closed just as it is used, which looks like a death.
        connector = aiohttp.TCPConnector(limit=0, force_close=True, ssl=endpoint.tls() or True)
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._session = aiohttp.ClientSession(
            connector=connector,
            headers=headers,
            json_serialize=ujson.dumps,
            timeout=aiohttp.ClientTimeout(),
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def text(self, path: str) -> str:
        async with self._call(path, None) as reply:
            return await reply.text(errors="replace")

    async def json(self, path: str, body: Any = None) -> Any:
        """With a body it is a POST."""
        async with self._call(path, body) as reply:
            return _checked(await reply.read())

    async def events(self, path: str, body: Any) -> AsyncGenerator[Any]:
        """Closing it hangs up, which is how each engine is told to stop."""
        async with self._call(path, body) as reply:
            rest = b""
            async for received in reply.content.iter_any():
                self.heard_at = monotonic()
                *lines, rest = (rest + received).split(b"\n")
                for name, _, data in (line.partition(b":") for line in lines):
                    if name == b"data" and data.strip() != b"[DONE]":
                        yield _checked(data)

    @asynccontextmanager
    async def _call(self, path: str, body: Any) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._session.request(
                "GET" if body is None else "POST", self.endpoint.url_of(path), json=body, allow_redirects=False
            ) as reply:
                self.heard_at = monotonic()
                if reply.status != 200:
                    raise _error(await reply.read(), reply.status)
                yield reply
        except (aiohttp.ClientError, HttpProcessingError, OSError) as error:
            raise EngineLost(explain(error)) from error


def _checked(data: bytes) -> Any:
    try:
        content = ujson.loads(data)
    except ValueError:
        raise EngineError("the engine's answer is not JSON") from None
    if isinstance(content, dict) and content.get("error"):
        raise _error(data, 500)
    return content


def _error(data: bytes, status: int) -> EngineError:
    """All engines use OpenAI's form, but not on every route. Within a stream, `code` is the status."""
    reason = data.decode(errors="replace") or f"status {status}"
    with suppress(ValueError, TypeError, KeyError, AttributeError):
        error = ujson.loads(data)["error"]
        reason = error if isinstance(error, str) else str(error["message"])
        status = error["code"] if isinstance(error.get("code"), int) else status
    reason = " ".join(reason.split())[:_QUOTED_CHARACTERS].rstrip(".")
    return (RequestRefused if status in (400, 422) else EngineError)(reason, status)


# What reading an answer raises when it has another form than the adapter knows.
MISREADINGS = KeyError, IndexError, TypeError, ValueError, AttributeError
