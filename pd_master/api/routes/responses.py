"""`/v1/responses`, and the routes for the responses that it stores."""

from fastapi import APIRouter, Request, Response

from baton_common.protocol.messages import ResponseStage
from baton_common.settings import MasterSettings
from pd_master.api import event_ids
from pd_master.api.background import (
    BackgroundResponses,
    response_key,
)
from pd_master.api.bodies import body_spec, in_thread
from pd_master.api.dialects.responses_request import ResponsesRequest
from pd_master.api.handler import Serving
from pd_master.api.middleware import tenant_of
from pd_master.api.response_store import ResponseStore, StoredResponse
from pd_master.api.responses import Json, encode_json_in_slices, json_response
from pd_master.api.responses_handler import EVENT_NUMBER, ResponsesHandler, event_stream, find_stored
from pd_master.errors import RequestError, invalid

_MAX_PAGE = 100


def _starting_after(request: Request) -> int:
    last_id = request.headers.get(event_ids.HEADER, "")
    number = last_id.rpartition(":")[2] or request.query_params.get("starting_after", "-1")
    if not EVENT_NUMBER.fullmatch(number):
        raise invalid(event_ids.HEADER if last_id else "starting_after", "it must be an event's sequence_number")
    return int(number)


def responses_routes(serving: Serving, store: ResponseStore, settings: MasterSettings) -> APIRouter:
    routes, background = APIRouter(prefix="/v1/responses"), BackgroundResponses(serving.finder)

    async def find(request: Request, response_id: str) -> StoredResponse:
        if (stored := await find_stored(store, background, tenant_of(request).name, response_id)) is None:
            raise _not_found(response_id)
        return stored

    async def answer_with(stored: StoredResponse) -> Response:
        content = await in_thread(stored.size, encode_json_in_slices, stored.response)
        return Response(content, media_type="application/json")

    @routes.post("", summary="Answer a conversation, as a list of items", openapi_extra=body_spec(ResponsesRequest))
    async def create(request: Request) -> Response:
        return ResponsesHandler(serving, request, settings, store, background)

    @routes.get("/{response_id}", summary="A stored response, or the events of a background one")
    async def retrieve(request: Request, response_id: str) -> Response:
        tenant = tenant_of(request).name
        key = response_key(tenant, response_id)
        after = _starting_after(request) if request.query_params.get("stream") == "true" else None
        if run := background.runs.get(key):
            return (
                await answer_with(await find(request, response_id))
                if after is None
                else event_stream(run, after, settings)
            )
        stored = await store.get(tenant, response_id)
        if stored and after is None:
            return await answer_with(stored)
        if (record := await background.find(key)) and after is None and not record.is_orphan:
            return Response(record.held.response, media_type="application/json")
        if record and (record := await background.find(key, whole=True)):
            return ResponsesHandler(serving, request, settings, store, background).resume(response_id, record, after)
        if stored:
            problem = "only a background response can be streamed again, for ten minutes after its end"
            raise invalid("stream", problem, "unsupported_parameter")
        raise _not_found(response_id)

    @routes.post("/{response_id}/cancel", summary="Stop a background response")
    async def cancel(request: Request, response_id: str) -> Response:
        if run := background.runs.get(key := response_key(tenant_of(request).name, response_id)):
            run.cancelled.set()
            await run.ended.wait()
        stored = await find(request, response_id)
        if not stored.response.get("background"):
            raise invalid(None, "Only a background response can be cancelled.")
        if stored.response["status"] == "in_progress" and (record := await background.find(key, whole=True)):
            stored.response["status"] = "cancelled"
            await background.keep(key, ResponseStage.CANCELLED, stored.response, record.held.body, record)
        return await answer_with(stored)

    @routes.get("/{response_id}/input_items", summary="The conversation before a stored response")
    async def input_items(request: Request, response_id: str) -> Response:
        query, stored = request.query_params, await find(request, response_id)
        items = [_as_listed(item, f"item_{number}") for number, item in enumerate(stored.input)]
        items = items if query.get("order") == "asc" else items[::-1]
        ids, limit = [item["id"] for item in items], query.get("limit", "20")
        if limit not in map(str, range(1, _MAX_PAGE + 1)):
            raise invalid("limit", f"it must be from 1 to {_MAX_PAGE}")
        if "after" in query and query["after"] not in ids:
            raise invalid("after", "it is not the id of an item")
        rest = items[len(ids) - ids[::-1].index(query["after"]) :] if "after" in query else items
        page = rest[: int(limit)]
        ends = {"first_id": page[0]["id"], "last_id": page[-1]["id"]} if page else {}
        return json_response({"object": "list", "data": page, **ends, "has_more": len(rest) > len(page)})

    @routes.delete("/{response_id}", summary="Delete a stored response")
    async def delete(request: Request, response_id: str) -> Response:
        if run := background.runs.get(key := response_key(tenant_of(request).name, response_id)):
            run.is_deleted = True
            run.cancelled.set()
            await run.ended.wait()
        was_stored, record = await store.delete(tenant_of(request).name, response_id), await background.find(key)
        if record and record.is_elsewhere and record.held.stage is not ResponseStage.RUNNING and not was_stored:
            raise RequestError(409, "stored_elsewhere", "Another master has stored this response; delete it there.")
        if record:
            await background.keep(key, ResponseStage.DELETED, {}, earlier=record)
        if not (was_stored or record or run):
            raise _not_found(response_id)
        return json_response({"id": response_id, "object": "response.deleted", "deleted": True})

    return routes


def _as_listed(item: Json, default_id: str) -> Json:
    listed = {"type": "message", "id": default_id} | {name: value for name, value in item.items() if value is not None}
    if isinstance(text := listed.get("content"), str):
        listed["content"] = [{"type": "output_text" if item.get("role") == "assistant" else "input_text", "text": text}]
    return listed


def _not_found(response_id: str) -> RequestError:
    return RequestError(404, "response_not_found", f"No response {response_id!r:.100} is stored.")
