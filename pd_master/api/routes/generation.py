"""The routes that generate. A reply is sent whole, or as server-sent events."""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import chain
from typing import Any, NoReturn

from fastapi import APIRouter, Request, Response
from starlette.datastructures import Headers
from starlette.types import Send

from baton_common.net.race import race
from pd_master.api.bodies import body_spec, in_thread
from pd_master.api.dialects.anthropic_reply import MessagesFormatter
from pd_master.api.dialects.base import GenerationRequestBody, ReplyFormatter, StreamFormatter
from pd_master.api.dialects.chat import ChatFormatter
from pd_master.api.dialects.completions import CompletionFormatter
from pd_master.api.dialects.lightllm import LightLlmFormatter, LightLlmStreamFormatter
from pd_master.api.dialects.llm_generate import LlmGenerateFormatter
from pd_master.api.handler import RequestHandler, Serving
from pd_master.api.responses import Json, encode_json, encode_json_in_slices
from pd_master.errors import RequestError
from pd_master.serving.request import Delta, DeltaBatches

_LARGE_BATCH_TOKENS = 64  # larger batches are encoded on another thread, so that no other stream waits
_SSE_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx would hold tokens back
}
_DIALECTS: dict[str, tuple[type[ReplyFormatter[Any]], str]] = {
    "/v1/chat/completions": (ChatFormatter, "Answer a conversation"),
    "/v1/completions": (CompletionFormatter, "Continue or score prompts"),
    "/v1/messages": (MessagesFormatter, "Answer a conversation, as Anthropic's API does"),
    "/generate": (LightLlmFormatter, "Continue a prompt, as LightLLM does"),
    "/generate_stream": (LightLlmStreamFormatter, "Stream a prompt's continuation, as LightLLM does"),
    "/llm_generate": (LlmGenerateFormatter, "Continue a prompt, and name the devices"),
}


class GenerationHandler(RequestHandler):
    def __init__(
        self, serving: Serving, request: Request, dialect: type[ReplyFormatter[Any]], keep_alive_s: float
    ) -> None:
        super().__init__(serving, request)
        self._dialect = dialect
        self._keep_alive_s = keep_alive_s

    async def respond(self, data: bytes, send: Send) -> None:
        body, size = await self.read(data)
        model = self.use_model(body.model)
        processor, service = model.processor, model.service
        service.require_queue_space(self.tenant.name)
        async with processor.load_media(body.attachments()):
            reply = self._dialect(body, processor, self.trace)
            streamed = isinstance(reply, StreamFormatter) and reply.body.stream
            request = await in_thread(size, body.to_request, processor)
            request = replace(request, adapter=processor.adapter_number(body.model), streamed=streamed)
            async with service.generate(request, self.tenant, self.trace) as batches:
                if isinstance(reply, StreamFormatter) and streamed:
                    await self._stream(reply, batches, send)
                else:
                    content = await _encode_full_reply(reply, batches)
                    await self.finish(reply)
                    await self.send_json(content, send)

    async def read(self, data: bytes) -> tuple[GenerationRequestBody, int]:
        """Returns the body, and its size in bytes."""
        return await self.parse(data, self._dialect.body_type), len(data)

    async def finish(self, reply: ReplyFormatter[Any]) -> None:
        """Is called once a reply is complete, and before the client gets its end."""

    def error_body(self, error: RequestError) -> Json:
        return self._dialect.error_body(error)

    async def _stream(self, reply: StreamFormatter[Any], batches: DeltaBatches, send: Send) -> None:
        """An error that comes after the headers is sent as the last event."""
        headers = Headers(_SSE_HEADERS | self.reply_headers())
        await send({"type": "http.response.start", "status": 200, "headers": headers.raw})
        stream = _EventStream(reply, self.request.state.raw_send)
        await stream.write(stream.framed(reply.first_events()))
        try:
            await race(stream.send_deltas(batches), stream.keep_alive(self._keep_alive_s))
            ending = stream.framed(reply.last_events())
            await self.finish(reply)
        except RequestError as error:
            self.record(error)
            ending = stream.framed(reply.error_events(error))
        await stream.write(ending + reply.terminator, more=False)


class _EventStream:
    def __init__(self, reply: StreamFormatter[Any], send: Send) -> None:
        self._reply = reply
        self._send = send
        self._is_silent = True  # since `keep_alive` last looked
        self._is_sending = False

    def framed(self, events: Iterable[Json], encoder: Callable[[Any], str] = encode_json) -> str:
        return "".join([self._reply.frame(event, encoder(event)) for event in events])

    async def write(self, text: str, *, more: bool = True) -> None:
        await self._send({"type": "http.response.body", "body": text.encode(), "more_body": more})

    async def send_deltas(self, batches: DeltaBatches) -> None:
        async for batch in batches:
            self._is_sending = True
            if _is_large(batch):
                self._is_silent = False
                for delta in batch:  # one at a time, since each choice may echo a whole prompt
                    await self.write(
                        await asyncio.to_thread(self.framed, self._reply.events(delta), encode_json_in_slices)
                    )
            elif text := self.framed(chain.from_iterable(map(self._reply.events, batch))):
                self._is_silent = False
                await self.write(text)
            self._is_sending = False

    async def keep_alive(self, interval_s: float) -> NoReturn:
        """Clients give up on a silent stream, and some do not count comments. So these are the dialect's own events."""
        while True:
            await asyncio.sleep(interval_s / 2)
            was_silent, self._is_silent = self._is_silent, True
            if was_silent and not self._is_sending and (text := self.framed(self._reply.idle_events())):
                await self.write(text)


async def _encode_full_reply(reply: ReplyFormatter[Any], batches: DeltaBatches) -> str:
    deltas = [delta async for batch in batches for delta in batch]
    if _is_large(deltas):
        return await asyncio.to_thread(lambda: encode_json_in_slices(reply.full(deltas)))
    return encode_json(reply.full(deltas))


def _is_large(deltas: list[Delta]) -> bool:
    return len(deltas) > _LARGE_BATCH_TOKENS or sum([len(delta.logprobs) for delta in deltas]) > _LARGE_BATCH_TOKENS


def generation_routes(serving: Serving, keep_alive_s: float) -> APIRouter:
    routes = APIRouter()

    def add(path: str, dialect: type[ReplyFormatter[Any]], summary: str) -> None:
        @routes.post(path, summary=summary, openapi_extra=body_spec(dialect.body_type))
        async def generate(request: Request) -> Response:
            return GenerationHandler(serving, request, dialect, keep_alive_s)

    for path, (dialect, summary) in _DIALECTS.items():
        add(path, dialect, summary)
    return routes
