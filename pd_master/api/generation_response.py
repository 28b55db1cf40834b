"""One request for a completion, from its first byte to its log line."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from itertools import chain
from time import monotonic
from typing import Any

from fastapi import Request, Response
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from baton_common.net.race import race
from pd_master.api.bodies import body_limit_bytes, disconnect, in_thread, parse_body, read_body
from pd_master.api.dialects.base import GenerationBody, Reply, StreamedReply
from pd_master.api.fields.unsupported import ignored_fields
from pd_master.api.middleware import MAX_ID_CHARACTERS, servers_own_send
from pd_master.api.responses import Json, encode, encode_gently, error_response
from pd_master.errors import RequestError
from pd_master.observability.request_trace import RequestTrace
from pd_master.serving.admission import open_logs
from pd_master.serving.request import Delta, DeltaBatches, GenerationRequest
from pd_master.serving.service import GenerationService

_BULKY_TOKENS = 64  # more than this many are rendered on another thread, so that no stream waits
_EVENT_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx would hold tokens back
}


class GenerationResponse(Response):
    """It is a response so that it holds the connection throughout, and notices at once when the client goes."""

    def __init__(self, service: GenerationService, request: Request, dialect: type[Reply[Any]]) -> None:
        super().__init__()
        self._service = service
        self._request = request
        self._dialect = dialect
        self._ignored: dict[str, str] = {}  # a header, for any reply
        session_id = request.headers.get("x-session-id", "")[:MAX_ID_CHARACTERS] or None
        self._trace = RequestTrace(request.state.request_id, session_id, request.scope["path"], monotonic())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._service.monitor.begin(self._trace)
        try:
            data = await read_body(self._request, body_limit_bytes(self._service))
            with self._service.door.visit():
                self._service.cluster.require_room()  # before any work is spent on it
                await race(self._answer(data, scope, receive, send), disconnect(receive))
        except (ClientDisconnect, asyncio.CancelledError):  # the client has gone, or the server is going
            pass
        except RequestError as error:
            self._record(error)
            refusal = error_response(error, self._dialect.error_body(error))
            refusal.headers.update(self._ignored)
            await refusal(scope, receive, send)
        except Exception:
            self._trace.outcome = "error"
            raise
        finally:
            self._service.monitor.end(self._trace, monotonic())

    async def _answer(self, data: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        service, size = self._service, len(data)
        body = await in_thread(size, self._parse, data)
        service.require_model(body.model)
        async with service.media.loaded(body.attachments()):
            reply = self._dialect(body, service, self._trace)
            await self._reply(reply, await in_thread(size, body.question, service), scope, receive, send)

    def _parse(self, data: bytes) -> GenerationBody:
        body = parse_body(data, self._dialect.request_type, self._service.tokenizer.max_model_len)
        self._ignored = ignored_fields(body)
        return body

    async def _reply(
        self, reply: Reply[Any], question: GenerationRequest, scope: Scope, receive: Receive, send: Send
    ) -> None:
        self._service.backend_options.check(question.sampling.backend_options)
        if (grammar := question.sampling.grammar) is not None:
            question = question.with_grammar(await self._service.grammars.checked(grammar, question.names.grammar))
        tokenizer, context_tokens = self._service.tokenizer, self._service.context_tokens
        logs = await asyncio.to_thread(open_logs, question, tokenizer, context_tokens, self._trace.session_id)
        with self._service.answering(question, logs, self._trace) as bursts:
            if isinstance(reply, StreamedReply) and reply.request.stream:
                await self._stream(reply, bursts, send)
            else:
                whole = [delta async for burst in bursts for delta in burst]
                if _is_bulky(whole):
                    content = await asyncio.to_thread(lambda: encode_gently(reply.whole(whole)))
                else:
                    content = encode(reply.whole(whole))
                await Response(content, headers=self._ignored, media_type="application/json")(scope, receive, send)

    async def _stream(self, reply: StreamedReply[Any], bursts: DeltaBatches, send: Send) -> None:
        """An error after the headers becomes the last event."""

        def framed(events: Iterable[Json], encoder: Callable[[Any], str] = encode) -> str:
            return "".join([reply.frame(event, encoder(event)) for event in events])

        def write(text: str, *, more: bool = True) -> Awaitable[None]:
            return send_body({"type": "http.response.body", "body": text.encode(), "more_body": more})

        send_body = servers_own_send(self._request.scope)
        await send(
            {"type": "http.response.start", "status": 200, "headers": Headers(_EVENT_HEADERS | self._ignored).raw}
        )
        await write(framed(reply.opening()))
        try:
            async for burst in bursts:
                if _is_bulky(burst):  # one at a time, since each choice may echo a whole prompt
                    for delta in burst:
                        await write(await asyncio.to_thread(framed, reply.events(delta), encode_gently))
                else:
                    await write(framed(chain.from_iterable(map(reply.events, burst))))
            ending = framed(reply.closing())
        except RequestError as error:
            self._record(error)
            ending = framed(reply.failure(error))
        await write(ending + reply.last_line, more=False)

    def _record(self, error: RequestError) -> None:
        self._trace.outcome = "error" if error.status >= 500 else "rejected"
        self._trace.error_code = error.code


def _is_bulky(deltas: list[Delta]) -> bool:
    return len(deltas) > _BULKY_TOKENS or sum([len(delta.scored) for delta in deltas]) > _BULKY_TOKENS
