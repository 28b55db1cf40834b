"""The routes that generate, from a request's first byte to its log line, and `/v1/models`."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from itertools import chain
from time import monotonic
from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from baton_common.net.race import race
from pd_master.api.bodies import body_limit_bytes, body_spec, in_thread, parse_body, read_body, wait_for_disconnect
from pd_master.api.dialects.base import GenerationRequestBody, ReplyFormatter, StreamFormatter
from pd_master.api.dialects.chat import ChatFormatter
from pd_master.api.dialects.completions import CompletionFormatter
from pd_master.api.dialects.lightllm import LightLlmFormatter, LightLlmStreamFormatter
from pd_master.api.dialects.llm_generate import LlmGenerateFormatter
from pd_master.api.dialects.responses import ResponsesFormatter
from pd_master.api.fields.unsupported import ignored_fields_header
from pd_master.api.middleware import MAX_ID_CHARACTERS
from pd_master.api.responses import Json, encode_json, encode_json_in_slices, error_response, json_response
from pd_master.errors import RequestError
from pd_master.observability.monitor import RequestStatsRecorder
from pd_master.observability.request_trace import RequestTrace
from pd_master.serving.input_processor import InputProcessor
from pd_master.serving.request import Delta, DeltaBatches
from pd_master.serving.service import GenerationService

_LARGE_BATCH_TOKENS = 64  # larger batches are encoded on another thread, so that no other stream waits
_SSE_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx would hold tokens back
}
_DIALECTS: dict[str, tuple[type[ReplyFormatter[Any]], str]] = {
    "/v1/chat/completions": (ChatFormatter, "Answer a conversation"),
    "/v1/completions": (CompletionFormatter, "Continue or score prompts"),
    "/v1/responses": (ResponsesFormatter, "Answer a conversation, as a list of items"),
    "/generate": (LightLlmFormatter, "Continue a prompt, as LightLLM does"),
    "/generate_stream": (LightLlmStreamFormatter, "Stream a prompt's continuation, as LightLLM does"),
    "/llm_generate": (LlmGenerateFormatter, "Continue a prompt, and name the devices"),
}


class GenerationHandler(Response):
    """Does all of a request's work inside the response, where it can notice at once that the client has left."""

    def __init__(
        self,
        service: GenerationService,
        processor: InputProcessor,
        monitor: RequestStatsRecorder,
        request: Request,
        dialect: type[ReplyFormatter[Any]],
    ) -> None:
        super().__init__()
        self._service = service
        self._processor = processor
        self._monitor = monitor
        self._request = request
        self._dialect = dialect
        self._ignored_header: dict[str, str] = {}
        session_id = request.headers.get("x-session-id", "")[:MAX_ID_CHARACTERS] or None
        self._trace = RequestTrace(request.state.request_id, session_id, request.scope["path"], monotonic())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._monitor.begin(self._trace)
        try:
            data = await read_body(self._request, body_limit_bytes(self._processor.takes_media))
            with self._service.admit():
                await race(self._respond(data, scope, receive, send), wait_for_disconnect(receive))
        except (ClientDisconnect, asyncio.CancelledError):  # the client has left, or the server is stopping
            pass
        except RequestError as error:
            self._record(error)
            await error_response(error, self._dialect.error_body(error), self._ignored_header)(scope, receive, send)
        except Exception:
            self._trace.outcome = "error"
            raise
        finally:
            self._monitor.end(self._trace, monotonic())

    async def _respond(self, data: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        body = await in_thread(len(data), self._parse, data)
        adapter = self._processor.require_model(body.model)
        async with self._processor.load_media(body.attachments()):
            reply = self._dialect(body, self._processor, self._trace)
            request = await in_thread(len(data), body.to_request, self._processor)
            streamed = isinstance(reply, StreamFormatter) and reply.body.stream
            request = replace(request, adapter=adapter, streamed=streamed)
            async with self._service.generate(request, self._trace) as batches:
                if isinstance(reply, StreamFormatter) and streamed:
                    await self._stream(reply, batches, send)
                else:
                    content = await _encode_full_reply(reply, batches)
                    await Response(content, 200, self._ignored_header, "application/json")(scope, receive, send)

    def _parse(self, data: bytes) -> GenerationRequestBody:
        body = parse_body(data, self._dialect.body_type, self._processor.tokenizer.max_model_len)
        self._ignored_header = ignored_fields_header(body)
        return body

    async def _stream(self, reply: StreamFormatter[Any], batches: DeltaBatches, send: Send) -> None:
        """Sends server-sent events. An error that comes after the headers is sent as the last event."""

        def framed(events: Iterable[Json], encoder: Callable[[Any], str] = encode_json) -> str:
            return "".join([reply.frame(event, encoder(event)) for event in events])

        def write(text: str, *, more: bool = True) -> Awaitable[None]:
            return raw_send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        raw_send: Send = self._request.state.raw_send
        headers = Headers(_SSE_HEADERS | self._ignored_header)
        await send({"type": "http.response.start", "status": 200, "headers": headers.raw})
        await write(framed(reply.first_events()))
        try:
            async for batch in batches:
                if _is_large(batch):
                    for delta in batch:  # one at a time, since each choice may echo a whole prompt
                        await write(await asyncio.to_thread(framed, reply.events(delta), encode_json_in_slices))
                else:
                    await write(framed(chain.from_iterable(map(reply.events, batch))))
            ending = framed(reply.last_events())
        except RequestError as error:
            self._record(error)
            ending = framed(reply.error_events(error))
        await write(ending + reply.terminator, more=False)

    def _record(self, error: RequestError) -> None:
        self._trace.outcome = "error" if error.status >= 500 else "rejected"
        self._trace.error_code = error.code


async def _encode_full_reply(reply: ReplyFormatter[Any], batches: DeltaBatches) -> str:
    deltas = [delta async for batch in batches for delta in batch]
    if _is_large(deltas):
        return await asyncio.to_thread(lambda: encode_json_in_slices(reply.full(deltas)))
    return encode_json(reply.full(deltas))


def _is_large(deltas: list[Delta]) -> bool:
    return len(deltas) > _LARGE_BATCH_TOKENS or sum([len(delta.logprobs) for delta in deltas]) > _LARGE_BATCH_TOKENS


def generation_routes(
    service: GenerationService, processor: InputProcessor, monitor: RequestStatsRecorder
) -> APIRouter:
    routes = APIRouter()
    created = int(time.time())

    def add(path: str, dialect: type[ReplyFormatter[Any]], summary: str) -> None:
        @routes.post(path, summary=summary, openapi_extra=body_spec(dialect.body_type))
        async def generate(request: Request) -> Response:
            return GenerationHandler(service, processor, monitor, request, dialect)

    for path, (dialect, summary) in _DIALECTS.items():
        add(path, dialect, summary)

    def describe_model(name: str) -> Json:
        model = {"id": name, "object": "model", "created": created, "owned_by": "baton"}
        parent = {"parent": processor.model_names[0]} if name in processor.adapter_names else {}
        return {**model, **parent, "max_model_len": processor.context_tokens}

    @routes.get("/v1/models")
    async def models() -> Response:
        names = processor.model_names + processor.adapter_names
        return json_response({"object": "list", "data": list(map(describe_model, names))})

    @routes.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        processor.require_model(name)
        return json_response(describe_model(name))

    return routes
