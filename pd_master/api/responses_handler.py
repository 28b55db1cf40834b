"""A request to `/v1/responses`: its stored conversation, and its life in the background if it asks for that."""

import asyncio
import re
from dataclasses import replace
from functools import partial
from typing import Any

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.types import Send

from baton_common.net.race import race
from baton_common.protocol.messages import ResponseStage
from baton_common.settings import MasterSettings
from pd_master.api import event_ids
from pd_master.api.background import (
    BackgroundRecord,
    BackgroundResponses,
    BackgroundRun,
    record_body,
    recorded_json,
    response_key,
)
from pd_master.api.bodies import body_limit_bytes, in_thread, parse_json
from pd_master.api.dialects.base import ReplyFormatter
from pd_master.api.dialects.responses_reply import ResponsesFormatter, response_id_of
from pd_master.api.dialects.responses_request import ResponsesRequest
from pd_master.api.handler import Serving
from pd_master.api.response_store import ResponseStore, StoredResponse
from pd_master.api.responses import Json, json_response
from pd_master.api.routes.generation import SSE_HEADERS, GenerationHandler
from pd_master.errors import RequestError, invalid
from pd_master.serving.held_streams import latest_outputs
from pd_master.serving.request import DeltaBatches

EVENT_NUMBER = re.compile(r"-1|[0-9]{1,9}")


class ResponsesHandler(GenerationHandler):
    """Creates a response, or with `resume` takes over a background one from its record."""

    def __init__(
        self,
        serving: Serving,
        request: Request,
        settings: MasterSettings,
        store: ResponseStore,
        background: BackgroundResponses,
    ) -> None:
        super().__init__(serving, request, ResponsesFormatter, settings)
        self._store, self._background = store, background
        self._record: BackgroundRecord | None = None
        self._after: int | None = None  # the number of the event after which the client wants a stream

    def resume(self, response_id: str, record: BackgroundRecord, after: int | None) -> "ResponsesHandler":
        self.trace.nonce, self._record, self._after = response_id.removeprefix("resp_"), record, after
        return self

    async def respond(self, data: bytes, send: Send) -> None:
        if self._record is None:
            body = await self.parse(data, ResponsesRequest)
            body.store &= self._store.tenant_bytes > 0
            if not body.background:
                resumed = self.resumed()
                await self.generate(data, body, await self._complete(data, body, resumed), resumed, send)
            elif last_id := self.request.headers.get(event_ids.HEADER):
                await self._resume_own_stream(data, last_id, send)
            else:
                await self._start_in_background(data, body, send)
        else:
            await self._continue_in_background(self._record, send)

    async def finish(self, reply: ReplyFormatter[Any]) -> None:
        assert isinstance(reply, ResponsesFormatter)
        if reply.body.store:
            await self._store.put(self.tenant.name, StoredResponse(reply.response, reply.body.given_items))

    async def _complete(self, data: bytes, body: ResponsesRequest, resumed: event_ids.StreamPosition | None) -> int:
        """The store may die with this master, so nodes keep what a stream takes from it. Returns the body's size."""
        refers = body.previous_response_id is not None or any(item.type == "item_reference" for item in body.input)
        if not (refers and body.stream):
            return await self._insert_stored(body, len(data))
        key = await self.stream_key(data)
        if resumed and (record := await self._background.find(key, whole=True)):
            size = len(record.held.body)
            await in_thread(size, lambda: body.set_input(parse_json(recorded_json(record.held.body))["input"]))
            return size
        size = await self._insert_stored(body, len(data))
        await self._background.keep(key, ResponseStage.ENDED, {}, await in_thread(size, record_body, data, body))
        return size

    async def _insert_stored(self, body: ResponsesRequest, size: int) -> int:
        """Puts the conversation that the request refers to into its input, and returns its size then."""
        earlier = []
        if body.previous_response_id is not None:
            previous = await find_stored(self._store, self._background, self.tenant.name, body.previous_response_id)
            if previous is None:
                raise invalid("previous_response_id", "no such response is stored", "previous_response_not_found")
            if previous.response["status"] == "in_progress":
                raise invalid("previous_response_id", "that response has not ended yet")
            earlier, size = previous.input + previous.response["output"], size + previous.size
        referred: dict[str, Json] = {}
        for item_id in [item.id for item in body.input if item.type == "item_reference"]:
            if item_id not in referred:
                output = await self._store.output(self.tenant.name, response_id_of(item_id))
                referred |= {item["id"]: item for item in output}
            if item_id not in referred:
                raise invalid("input", f"the item {item_id!r:.100} is not stored", "item_not_found")
        if earlier or referred:
            limits = body_limit_bytes(self.models.takes_media), self.models.max_model_len
            size = await in_thread(size, body.insert_stored, earlier, referred, *limits)
        return size

    # Background responses.

    async def _start_in_background(self, data: bytes, body: ResponsesRequest, send: Send) -> None:
        if not body.store:
            raise invalid("background", "it needs store to be true, and a server with --response-store-mb above 0")
        size, self._after = await self._insert_stored(body, len(data)), -1 if body.stream else None
        await self._run(body, await in_thread(size, record_body, data, body), send)

    async def _resume_own_stream(self, data: bytes, last_id: str, send: Send) -> None:
        response_id, _, number = last_id.partition(":")
        record = await self._background.find(key := response_key(self.tenant.name, response_id), whole=True)
        digest = await in_thread(len(data), event_ids.stream_key, data)
        if not (record and EVENT_NUMBER.fullmatch(number) and record.held.body.startswith(digest)):
            raise event_ids.not_resumable()
        if run := self._background.runs.get(key):
            await event_stream(run, int(number), self.settings)(self.request.scope, self.request.receive, send)
        else:
            await self.resume(response_id, record, int(number))._continue_in_background(record, send)

    async def _continue_in_background(self, record: BackgroundRecord, send: Send) -> None:
        response, text = await record.response(), record.held.body
        if response["status"] in ("cancelled", "failed"):
            raise invalid("stream", f"the response's status is {response['status']}, so it has no more events")
        if usage := response["usage"]:
            self.trace.earlier_cached_tokens = usage["input_tokens_details"]["cached_tokens"]
        await self._run(await self.parse(recorded_json(text).encode(), ResponsesRequest), text, send)

    async def _run(self, body: ResponsesRequest, text: str, send: Send) -> None:
        """If the response has ended, or another master runs it, this only makes its events again for one client."""
        key, record = response_key(self.tenant.name, f"resp_{self.trace.nonce}"), self._record
        held = latest_outputs(record.answers) if record and body.num_logprobs() is None else {}
        async with self.prepared(body, len(text)) as (reply, request, service):
            assert isinstance(reply, ResponsesFormatter)
            request = replace(request, streamed=True, stream_key=key, held_outputs=held)
            async with service.generate(request, self.tenant, self.trace) as batches:
                own = BackgroundRun(reply, with_ids=not self.settings.no_stream_ids)
                run = self._background.runs.get(key, own)  # another request may have taken it over meanwhile
                if run is own and record and not all(node.info.is_exact for _, node in self.models.nodes()):
                    own.seen_by_client = self._after
                answer = json_response(run.reply.in_progress(), 200, self.reply_headers())
                if self._after is not None:
                    answer = event_stream(run, self._after, self.settings, self.reply_headers())
                answering = partial(answer, self.request.scope, self.request.receive, send)
                if run is own and record and not record.is_orphan:
                    await asyncio.gather(self._drive(key, text, run, batches, is_owner=False), answering())
                elif run is own:
                    with self._background.running(key, run):
                        await self._background.keep(key, ResponseStage.RUNNING, reply.in_progress(), text, record)
                        self.outlives_client = True
                        await asyncio.gather(self._drive(key, text, run, batches, is_owner=True), answering())
        if run is not own:
            await answering()

    async def _drive(self, key: str, text: str, run: BackgroundRun, batches: DeltaBatches, *, is_owner: bool) -> None:
        """The response is stored before any client sees its end: by its owner, or here if that has died meanwhile."""
        try:
            try:
                watching = self._background.watch(key, run, text if is_owner else None)
                await race(run.generate(batches), run.cancelled.wait(), watching)
                failure = None
            except RequestError as error:
                if error.code == "shutting_down":  # another master can still continue it
                    raise
                self.record(failure := error)
            record = await self._background.check(key, run)
            stage, ending = ResponseStage.ENDED, list[Json]()
            if run.cancelled.is_set():
                stage = ResponseStage.CANCELLED
                run.reply.cancel()
            else:
                ending = list(run.reply.error_events(failure) if failure else run.reply.last_events())
            if (is_owner or (record and record.is_orphan)) and not run.is_deleted:
                await self._background.keep(key, stage, run.reply.response, text, record)
                await self.finish(run.reply)
            run.add(ending)
        except RequestError as error:
            self.record(error)
            run.add(run.reply.error_events(error), numbered=False)
        run.end()


def event_stream(
    run: BackgroundRun, after: int, settings: MasterSettings, headers: dict[str, str] | None = None
) -> Response:
    return StreamingResponse(run.follow(after, settings.stream_keep_alive), headers=SSE_HEADERS | (headers or {}))


async def find_stored(
    store: ResponseStore, background: BackgroundResponses, tenant: str, response_id: str
) -> StoredResponse | None:
    """A background response is found while it runs too, and on any master for as long as nodes have its record."""
    if run := background.runs.get(key := response_key(tenant, response_id)):
        return StoredResponse(run.reply.response or run.reply.in_progress(), run.reply.body.given_items)
    if (stored := await store.get(tenant, response_id)) or not (record := await background.find(key, whole=True)):
        return stored
    size = len(record.held.body)
    body = await in_thread(size, parse_json, recorded_json(record.held.body))
    return StoredResponse(await record.response(), body["input"], size)
