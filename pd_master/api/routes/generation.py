"""The routes that generate. A reply is sent whole, or as server-sent events."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any, NoReturn

from fastapi import APIRouter, Request, Response
from starlette.datastructures import Headers
from starlette.types import Send

from baton_common.net.race import race
from baton_common.settings import MasterSettings
from pd_master.api import event_ids
from pd_master.api.bodies import body_spec, in_thread
from pd_master.api.dialects.anthropic_reply import MessagesFormatter
from pd_master.api.dialects.base import GenerationRequestBody, ReplyFormatter, StreamFormatter
from pd_master.api.dialects.chat import ChatFormatter
from pd_master.api.dialects.completions import CompletionFormatter
from pd_master.api.dialects.lightllm import LightLlmFormatter, LightLlmStreamFormatter
from pd_master.api.dialects.llm_generate import LlmGenerateFormatter
from pd_master.api.event_ids import EventFramer, StreamPosition
from pd_master.api.handler import RequestHandler, Serving
from pd_master.api.handover import KeptRequest
from pd_master.api.responses import Json, encode_json, encode_json_in_slices
from pd_master.errors import RequestError
from pd_master.serving.held_streams import latest_outputs
from pd_master.serving.request import Delta, DeltaBatches, GenerationRequest, HeldOutput
from pd_master.serving.service import GenerationService

_LARGE_BATCH_TOKENS = 64  # larger batches are encoded on another thread, so that no other stream waits
_LARGE_BODY_BYTES = 256 << 10  # and larger bodies are hashed on one
SSE_HEADERS = {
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
        self, serving: Serving, request: Request, dialect: type[ReplyFormatter[Any]], settings: MasterSettings
    ) -> None:
        super().__init__(serving, request)
        self.settings = settings
        self._dialect, self._finder = dialect, serving.finder

    async def respond(self, data: bytes, send: Send) -> None:
        await self.generate(data, await self.parse(data, self._dialect.body_type), len(data), self.resumed(), send)

    def resumed(self) -> StreamPosition | None:
        """If the client resumes a stream, takes that stream's nonce and returns where it stands."""
        if not (last_id := self.request.headers.get(event_ids.HEADER)):
            return None
        position = StreamPosition.parse(last_id)
        self.trace.nonce = position.nonce
        return position

    async def stream_key(self, data: bytes) -> str:
        """It covers who asks and what, so a resume finds only the tokens of its own request."""
        owner = "named " + self.tenant.name if self.tenant.name else getattr(self.request.state, "api_key", "")
        derive = partial(event_ids.stream_key, owner, self.trace.route, self.trace.nonce, data)
        return derive() if len(data) < _LARGE_BODY_BYTES else await in_thread(len(data), derive)

    async def generate(
        self, data: bytes, body: GenerationRequestBody, size_bytes: int, resumed: StreamPosition | None, send: Send
    ) -> None:
        """`data` is the body as it was sent, and `size_bytes` its size with whatever it refers to."""
        async with self.prepared(body, size_bytes) as (reply, request, service):
            if isinstance(reply, StreamFormatter) and reply.body.stream:
                request = await self._as_stream(data, reply, request, resumed)
                async with service.generate(request, self.tenant, self.trace) as batches:
                    sends_ids = not self.settings.no_stream_ids
                    framer = EventFramer(reply, request.stream_key, request.choices, resumed, sends_ids=sends_ids)
                    await self._stream(reply, framer, batches, send)
            elif resumed:
                raise event_ids.not_resumable("only a stream can be resumed")
            else:
                async with service.generate(request, self.tenant, self.trace) as batches:
                    content = await _encode_full_reply(reply, batches)
                    await self.finish(reply)
                    await self.send_json(content, send)

    @asynccontextmanager
    async def prepared(
        self, body: GenerationRequestBody, size_bytes: int
    ) -> AsyncIterator[tuple[ReplyFormatter[Any], GenerationRequest, GenerationService]]:
        """The request's media stay loaded during the block."""
        model = await self.use_model(body.model)
        processor, service = model.processor, model.service
        service.require_queue_space(self.tenant.name)
        async with processor.load_media(body.attachments()):
            reply = self._dialect(body, processor, self.trace)
            request = await in_thread(size_bytes, body.to_request, processor)
            yield reply, replace(request, adapter=processor.adapter_number(body.model), nonce=self.trace.nonce), service

    async def finish(self, reply: ReplyFormatter[Any]) -> None:
        """Is called once a reply is complete, and before the client gets its end."""

    def error_body(self, error: RequestError) -> Json:
        return self._dialect.error_body(error)

    async def _as_stream(
        self, data: bytes, reply: StreamFormatter[Any], request: GenerationRequest, resumed: StreamPosition | None
    ) -> GenerationRequest:
        if request.choices > event_ids.MAX_CHOICES:
            if resumed:
                raise event_ids.not_resumable(f"a stream of more than {event_ids.MAX_CHOICES} choices has no ids")
            return replace(request, streamed=True)
        key = await self.stream_key(data)
        held: Mapping[int, HeldOutput] = {}
        if resumed:
            resumed.require_stream(key, request.choices)
            if any(resumed.counts):
                self.trace.earlier_cached_tokens = resumed.cached_tokens
            held = await self._held_outputs(key, reply, request, resumed)
        return replace(request, streamed=True, stream_key=key, held_outputs=held)

    async def _held_outputs(
        self, key: str, reply: StreamFormatter[Any], request: GenerationRequest, resumed: StreamPosition
    ) -> Mapping[int, HeldOutput]:
        """Nodes hold no logprobs, so the tokens whose logprobs are still to be sent must be sampled again."""
        echoes = request.prompts[0].echo is not None
        seen_tokens = [count - echoes for count in resumed.counts]
        held = latest_outputs(await self._finder.find(key, whole=True), seen_tokens)
        if request.sampling.top_logprobs is None:
            return held
        if echoes or reply.repeats_logprobs:
            return {}
        return {at: HeldOutput(ids[: max(0, seen_tokens[at] - 1)], node) for at, (ids, node) in held.items()}

    async def _stream(
        self, reply: StreamFormatter[Any], framer: EventFramer, batches: DeltaBatches, send: Send
    ) -> None:
        """An error that comes after the headers is sent as the last event."""
        headers = Headers(SSE_HEADERS | self.reply_headers())
        await send({"type": "http.response.start", "status": 200, "headers": headers.raw})
        kept = self.kept if framer.last_id and self.kept and self.kept.note_position(framer.last_id) else None
        stream = _EventStream(framer, self.request.state.raw_send, kept)
        await stream.write(framer.first())
        try:
            await race(stream.send_deltas(batches), stream.keep_alive(self.settings.stream_keep_alive))
            ending = framer.last()
            await self.finish(reply)
        except RequestError as error:
            self.record(error)
            ending = framer.error(error)
        await stream.write(ending, more=False)


class _EventStream:
    def __init__(self, framer: EventFramer, send: Send, kept: KeptRequest | None) -> None:
        self._framer = framer
        self._kept = kept
        self._send = send
        self._written_at = monotonic()
        self._is_sending = False

    async def write(self, text: str, *, more: bool = True) -> None:
        body, self._written_at = text.encode(), monotonic()
        if self._kept and body and more:
            self._kept.note_chunk(len(body), self._framer.last_id)
        await self._send({"type": "http.response.body", "body": body, "more_body": more})

    async def send_deltas(self, batches: DeltaBatches) -> None:
        async for batch in batches:
            self._is_sending = True
            if _is_large(batch):
                for delta in batch:  # one at a time, since each choice may echo a whole prompt
                    await self.write(await asyncio.to_thread(self._framer.delta, delta, encode_json_in_slices))
            elif text := "".join(map(self._framer.delta, batch)):
                await self.write(text)
            self._is_sending = False

    async def keep_alive(self, interval_s: float) -> NoReturn:
        """It waits for the whole interval, since a client that times its stream may take any event for a token."""
        while True:
            silent_since = self._written_at
            await asyncio.sleep(silent_since + interval_s - monotonic())
            if self._written_at == silent_since:
                self._written_at = monotonic()
                if not self._is_sending and (text := self._framer.idle()):
                    await self.write(text)


async def _encode_full_reply(reply: ReplyFormatter[Any], batches: DeltaBatches) -> str:
    deltas = [delta async for batch in batches for delta in batch]
    if _is_large(deltas):
        return await asyncio.to_thread(lambda: encode_json_in_slices(reply.full(deltas)))
    return encode_json(reply.full(deltas))


def _is_large(deltas: list[Delta]) -> bool:
    return len(deltas) > _LARGE_BATCH_TOKENS or sum([len(delta.logprobs) for delta in deltas]) > _LARGE_BATCH_TOKENS


def generation_routes(serving: Serving, settings: MasterSettings) -> APIRouter:
    routes = APIRouter()

    def add(path: str, dialect: type[ReplyFormatter[Any]], summary: str) -> None:
        @routes.post(path, summary=summary, openapi_extra=body_spec(dialect.body_type))
        async def generate(request: Request) -> Response:
            return GenerationHandler(serving, request, dialect, settings)

    for path, (dialect, summary) in _DIALECTS.items():
        add(path, dialect, summary)
    return routes
