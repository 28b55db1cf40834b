"""The HTTP client of an external engine, and the errors that its calls raise."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager, suppress
from time import monotonic
from typing import Any, Self

import aiohttp
import ujson
from aiohttp.http_exceptions import HttpProcessingError

from baton_common.net.endpoint import HttpEndpoint, why_unreachable
from baton_common.net.http import bearer_header, sse_data

# What an adapter raises when it reads a reply that does not have the form that it expects.
MALFORMED_REPLY_ERRORS = KeyError, IndexError, TypeError, ValueError, AttributeError
_QUOTED_CHARACTERS = 500


class ExternalEngineLost(Exception):
    """The engine is gone, and all its work with it."""


class ExternalEngineError(Exception):
    """One call failed. The engine itself may still be healthy."""

    def __init__(self, reason: str, status: int = 500) -> None:
        super().__init__(reason)
        self.status = status


class ExternalEngineRefusal(ExternalEngineError):
    """The engine rejected the request as invalid."""


class ExternalKvFullError(ExternalEngineError):
    """The engine's KV cache is full. The request can be tried again once others have made room."""


class ExternalEngineClient:
    def __init__(self, endpoint: HttpEndpoint, api_key: str | None) -> None:
        self.endpoint = endpoint
        self.last_heard_at = monotonic()
        # No keep-alive: the engine may close an idle connection just as it is reused, which would look like a crash.
        connector = aiohttp.TCPConnector(limit=0, force_close=True, ssl=endpoint.tls() or True)
        headers, no_timeout = bearer_header(api_key), aiohttp.ClientTimeout()
        self._session = aiohttp.ClientSession(
            connector=connector, headers=headers, json_serialize=ujson.dumps, timeout=no_timeout
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def text(self, path: str) -> str:
        async with self._call(path, None) as reply:
            return await reply.text(errors="replace")

    async def json(self, path: str, body: Any = None) -> Any:
        """Sends a GET, or a POST if there is a body."""
        async with self._call(path, body) as reply:
            return _parse_reply(await reply.read())

    async def events(self, path: str, body: Any) -> AsyncGenerator[Any]:
        """Streams a reply's events. Closing the generator disconnects, which makes every engine abort the request."""
        async with self._call(path, body) as reply:
            rest = b""  # lines are split here, since aiohttp would limit their length
            async for received in reply.content.iter_any():
                self.last_heard_at = monotonic()
                *lines, rest = (rest + received).split(b"\n")
                for data in filter(None, map(sse_data, lines)):
                    yield _parse_reply(data)

    @asynccontextmanager
    async def _call(self, path: str, body: Any) -> AsyncIterator[aiohttp.ClientResponse]:
        method, url = "GET" if body is None else "POST", self.endpoint.url_of(path)
        try:
            async with self._session.request(method, url, json=body, allow_redirects=False) as reply:
                self.last_heard_at = monotonic()
                if reply.status != 200:
                    raise _parse_error(await reply.read(), reply.status)
                yield reply
        except (aiohttp.ClientError, HttpProcessingError, OSError) as error:
            raise ExternalEngineLost(why_unreachable(error)) from error


def _parse_reply(data: bytes) -> Any:
    try:
        content = ujson.loads(data)
    except ValueError:
        raise ExternalEngineError("the engine's reply is not JSON") from None
    if isinstance(content, dict) and content.get("error"):
        raise _parse_error(data, 500)
    return content


def _parse_error(data: bytes, status: int) -> ExternalEngineError:
    """All engines use OpenAI's error format, but not on every route. Within a stream, `code` is the status."""
    reason = data.decode(errors="replace") or f"status {status}"
    with suppress(ValueError, TypeError, KeyError, AttributeError):
        error = ujson.loads(data)["error"]
        reason = error if isinstance(error, str) else str(error["message"])
        status = error["code"] if isinstance(error.get("code"), int) else status
    reason = " ".join(reason.split())[:_QUOTED_CHARACTERS].rstrip(".")
    return (ExternalEngineRefusal if status in (400, 422) else ExternalEngineError)(reason, status)
