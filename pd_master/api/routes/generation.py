"""The routes that generate, and the list of the one model that does."""

import time
from typing import Any

from fastapi import APIRouter, Request, Response

from pd_master.api.dialects.base import Reply
from pd_master.api.dialects.chat import ChatReply
from pd_master.api.dialects.completions import CompletionReply
from pd_master.api.dialects.lightllm import GenerateReply, GenerateStreamReply
from pd_master.api.dialects.llm_generate import LlmGenerateReply
from pd_master.api.dialects.responses_reply import ResponsesReply
from pd_master.api.generation_response import GenerationResponse
from pd_master.api.openapi import takes
from pd_master.api.responses import Json, json_response
from pd_master.serving.service import GenerationService

_DIALECTS: dict[str, tuple[type[Reply[Any]], str]] = {
    "/v1/chat/completions": (ChatReply, "Answer a conversation"),
    "/v1/completions": (CompletionReply, "Continue or score prompts"),
    "/v1/responses": (ResponsesReply, "Answer a conversation, as a list of items"),
    "/generate": (GenerateReply, "Continue a prompt, as LightLLM does"),
    "/generate_stream": (GenerateStreamReply, "Stream a prompt's continuation, as LightLLM does"),
    "/llm_generate": (LlmGenerateReply, "Continue a prompt, and name the devices"),
}


def generation_routes(service: GenerationService) -> APIRouter:
    routes = APIRouter()
    created = int(time.time())

    def add(path: str, dialect: type[Reply[Any]], summary: str) -> None:
        @routes.post(path, summary=summary, openapi_extra=takes(dialect.request_type))
        async def generate(request: Request) -> Response:
            return GenerationResponse(service, request, dialect)

    for path, (dialect, summary) in _DIALECTS.items():
        add(path, dialect, summary)

    def describe_model(name: str) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "baton",
            "max_model_len": service.context_tokens,
        }

    @routes.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": list(map(describe_model, service.model_names))})

    @routes.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        service.require_model(name)
        return json_response(describe_model(name))

    return routes
