"""A client of an OpenAI-compatible server. Each call opens its own connection, so any event loop may make one."""

import asyncio
import json
import os
import re
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager
from time import monotonic
from typing import TYPE_CHECKING, Any, NamedTuple

from baton.client.errors import BatonError, TransientError
from baton.client.options import encode
from baton_common.errors import SetupError
from baton_common.net.http import bearer_header, client_tls_context, parse_url, sse_data

if TYPE_CHECKING:
    import aiohttp

_CONNECT_TIMEOUT_S = 30.0
_BUFFER_BYTES = 1 << 20  # this also bounds the length of a line in a stream
_QUOTED_CHARACTERS = 500
_TRANSIENT_STATUSES = 408, 429, 502, 503, 504
# An error in mid-stream has no status. Other servers give one as its code.
_TRANSIENT_CODES = "queue_full", "shutting_down", "no_node_available", *_TRANSIENT_STATUSES
_RESUME_TIMEOUT_S = 60.0
_LOST_AFTER_S = 60.0  # a master keeps its streams alive, so one that is silent for this long is frozen or gone
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.05, 1.0
# Another server's ids need not be ones to resume from. It might begin its answer again.
_EVENT_ID = re.compile(rb"id: ([0-9a-f]{32}:[0-9a-z.:]+)\s*")


class WholeReply(NamedTuple):
    status: int
    body: dict[str, Any]
    error: BatonError | None  # what the body says, unless the status is 200
    request_id: str | None
    ignored_fields: str | None


class ApiClient:
    def __init__(self, url: str, api_key: str | None = None, tls_ca: str | os.PathLike[str] | None = None) -> None:
        try:
            self.url = parse_url(url).geturl()
            self._tls = client_tls_context(tls_ca) if tls_ca else True
        except SetupError as error:
            raise BatonError(str(error)) from error
        if api_key is not None and not (api_key.isascii() and api_key.isprintable()):
            raise BatonError("An API key must be printable ASCII.")
        self._headers = {"Content-Type": "application/json", **bearer_header(api_key)}
        self.resume_timeout_s = _RESUME_TIMEOUT_S  # for how long a stream that has broken off tries to go on

    async def get(self, path: str) -> Any:
        async with self._call("GET", path, None, _CONNECT_TIMEOUT_S) as reply:
            if error := await _error_in(reply):
                raise error
            return self._parse(await reply.read())

    async def post(self, path: str, body: Mapping[str, Any]) -> WholeReply:
        """A refusal is returned like an answer, unless it is worth a retry."""
        async with self._call("POST", path, encode(body), None) as reply:
            if isinstance(error := await _error_in(reply), TransientError):
                raise error
            try:
                content = self._parse(await reply.read())
            except BatonError:
                if error is None:
                    raise
                content = {"error": {"message": str(error)}}  # such as a proxy's page
            headers = reply.headers
            return WholeReply(
                reply.status, content, error, headers.get("X-Request-Id"), headers.get("X-Ignored-Fields")
            )

    async def events(self, path: str, body: Mapping[str, Any], silence_s: float | None = None) -> AsyncGenerator[Any]:
        """Yields the chunks of a streamed reply, the last with its usage. `silence_s` bounds the wait for each."""
        async with aclosing(self._events(path, _streamed(body), silence_s, "")) as events:
            async for _, chunk in events:
                yield chunk

    async def resumed_events(self, path: str, body: Mapping[str, Any]) -> AsyncGenerator[Any]:
        """Like `events`, but a stream that loses its master goes on with whichever answers at this URL next."""
        content, last_id = _streamed(body), ""
        broke_at, pause_s = None, _FIRST_PAUSE_S  # since the last event
        while True:
            try:
                async with aclosing(self._events(path, content, _LOST_AFTER_S if last_id else None, last_id)) as events:
                    async for last_id, chunk in events:  # noqa: B007
                        broke_at, pause_s = None, _FIRST_PAUSE_S
                        yield chunk
                return
            except TransientError as error:
                # After this error in mid-stream, the master has waited for a node already.
                has_waited = error.status is None and error.code == "no_node_available"
                broke_at = broke_at or monotonic()
                if not last_id or has_waited or monotonic() - broke_at >= self.resume_timeout_s:
                    raise
            except BatonError as error:
                if error.code in ("stream_diverged", "invalid_event_id"):  # whereas the request itself may be sent anew
                    raise TransientError(str(error), error.status, error.code) from error
                raise
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

    async def _events(
        self, path: str, content: bytes, silence_s: float | None, last_id: str
    ) -> AsyncGenerator[tuple[str, Any]]:
        """Yields the chunks after `last_id`, each with its own id if it has one."""
        async with self._call("POST", path, content, silence_s, {"Last-Event-ID": last_id} if last_id else {}) as reply:
            if error := await _error_in(reply):
                raise error
            event_id = ""
            while line := await _next_line(reply, silence_s or (_LOST_AFTER_S if event_id else None)):
                if data := sse_data(line):
                    if (chunk := self._parse(data)).get("error"):
                        raise _parse_error(data, None)
                    yield event_id, chunk
                elif match := _EVENT_ID.fullmatch(line):
                    event_id = match[1].decode()

    def _parse(self, data: bytes) -> dict[str, Any]:
        try:
            if isinstance(content := json.loads(data), dict):
                return content
        except (ValueError, RecursionError):
            pass
        raise BatonError(f"The server at {self.url} did not answer with a JSON object.")

    @asynccontextmanager
    async def _call(
        self,
        method: str,
        path: str,
        body: bytes | None,
        silence_s: float | None,
        headers: Mapping[str, str] | None = None,
    ) -> AsyncIterator["aiohttp.ClientResponse"]:
        import aiohttp  # here, since every process of a cluster imports `baton`
        from aiohttp.http_exceptions import HttpProcessingError

        timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_S, sock_read=silence_s)
        try:
            async with (
                aiohttp.ClientSession(headers=self._headers, timeout=timeout, read_bufsize=_BUFFER_BYTES) as session,
                session.request(
                    method, self.url + path, data=body, headers=headers, ssl=self._tls, allow_redirects=False
                ) as reply,
            ):
                yield reply
        except aiohttp.ClientConnectorError as error:
            reason = os.strerror(error.errno or 0) if isinstance(error.os_error, ConnectionError) else error.os_error
            kind = BatonError if isinstance(error, aiohttp.ClientConnectorCertificateError) else TransientError
            raise kind(f"Cannot reach {self.url}: {reason}.") from error
        except TimeoutError as error:
            raise TransientError(f"The server at {self.url} was silent for too long.") from error
        except (aiohttp.ClientError, HttpProcessingError) as error:
            raise TransientError(f"The connection to {self.url} broke ({type(error).__name__}).") from error


async def _next_line(reply: "aiohttp.ClientResponse", timeout_s: float | None) -> bytes:
    async with asyncio.timeout(timeout_s):
        return await reply.content.readline()


def _streamed(body: Mapping[str, Any]) -> bytes:
    fields = {"stream": True, "stream_options": {"include_usage": True}, **body}
    return encode({name: value for name, value in fields.items() if value is not None})


async def _error_in(reply: "aiohttp.ClientResponse") -> BatonError | None:
    if reply.status == 200:
        return None
    return _parse_error(await reply.read(), reply.status, reply.headers.get("Retry-After", ""))


def _parse_error(data: bytes, status: int | None, retry_after: str = "") -> BatonError:
    try:
        error = json.loads(data)["error"]
        message, code = str(error["message"]), error.get("code")
    except (ValueError, TypeError, KeyError, RecursionError):
        said = " ".join(data[:_QUOTED_CHARACTERS].decode(errors="replace").split())
        message, code = f"The server answered {status or 'with an error'}: {said}", None
    if status in _TRANSIENT_STATUSES or code in _TRANSIENT_CODES:
        return TransientError(message, status, code, float(retry_after) if retry_after.isdecimal() else 0.0)
    return BatonError(message, status, code)
