"""`/v1/responses`, and the routes for the responses that it stores."""

from typing import Any

from fastapi import APIRouter, Request, Response

from pd_master.api.bodies import body_limit_bytes, body_spec, in_thread
from pd_master.api.dialects.base import ReplyFormatter
from pd_master.api.dialects.responses_reply import ResponsesFormatter, response_id_of
from pd_master.api.dialects.responses_request import ResponsesRequest
from pd_master.api.handler import Serving
from pd_master.api.middleware import tenant_of
from pd_master.api.response_store import ResponseStore, StoredResponse
from pd_master.api.responses import Json, encode_json_in_slices, json_response
from pd_master.api.routes.generation import GenerationHandler
from pd_master.errors import RequestError, invalid

_MAX_PAGE = 100


class ResponsesHandler(GenerationHandler):
    def __init__(self, serving: Serving, request: Request, store: ResponseStore, keep_alive_s: float) -> None:
        super().__init__(serving, request, ResponsesFormatter, keep_alive_s)
        self._store = store

    async def read(self, data: bytes) -> tuple[ResponsesRequest, int]:
        """Puts the conversation that the request refers to into its input."""
        body = await self.parse(data, ResponsesRequest)
        body.store &= self._store.tenant_bytes > 0
        earlier, size = [], len(data)
        if body.previous_response_id is not None:
            previous = await self._store.get(self.tenant.name, body.previous_response_id)
            if previous is None:
                raise invalid("previous_response_id", "no such response is stored", "previous_response_not_found")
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
        return body, size

    async def finish(self, reply: ReplyFormatter[Any]) -> None:
        assert isinstance(reply, ResponsesFormatter)
        if reply.body.store:
            await self._store.put(self.tenant.name, StoredResponse(reply.response, reply.body.given_items))


def responses_routes(serving: Serving, store: ResponseStore, keep_alive_s: float) -> APIRouter:
    routes = APIRouter(prefix="/v1/responses")

    async def find(request: Request, response_id: str) -> StoredResponse:
        if (stored := await store.get(tenant_of(request).name, response_id)) is None:
            raise _not_found(response_id)
        return stored

    @routes.post("", summary="Answer a conversation, as a list of items", openapi_extra=body_spec(ResponsesRequest))
    async def create(request: Request) -> Response:
        return ResponsesHandler(serving, request, store, keep_alive_s)

    @routes.get("/{response_id}", summary="A stored response")
    async def retrieve(request: Request, response_id: str) -> Response:
        if request.query_params.get("stream") == "true":
            raise invalid("stream", "a stored response cannot be streamed again", "unsupported_parameter")
        stored = await find(request, response_id)
        return Response(
            await in_thread(stored.size, encode_json_in_slices, stored.response), media_type="application/json"
        )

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
        if not await store.delete(tenant_of(request).name, response_id):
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
