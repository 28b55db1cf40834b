"""`/v1/models`. An entry has the fields of both OpenAI's and Anthropic's API."""

from datetime import UTC, datetime

from fastapi import APIRouter, Response

from pd_master.api.responses import Json, json_response
from pd_master.serving.models import ServedModels


def model_routes(served: ServedModels) -> APIRouter:
    routes, started = APIRouter(), datetime.now(UTC).replace(microsecond=0)

    def describe(name: str) -> Json:
        processor = (model := served.named(name)).processor
        for_openai = {"id": name, "object": "model", "created": int(started.timestamp()), "owned_by": "baton"}
        for_anthropic = {"type": "model", "display_name": name, "created_at": started.isoformat()}
        parent = {"parent": processor.model_names[0]} if name in processor.adapter_names else {}
        size = {"dimensions": model.pooling.dimensions} if model.pooling and model.task == "embed" else {}
        own = {"max_model_len": processor.context_tokens, "task": model.task, **size}
        return {**for_openai, **for_anthropic, **parent, **own}

    @routes.get("/v1/models")
    async def models() -> Response:
        entries = [describe(name) for model in served for name in model.processor.names]
        return json_response({"object": "list", "data": entries, "has_more": False})

    @routes.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return json_response(describe(name))

    return routes
