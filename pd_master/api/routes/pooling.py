"""The routes that embed and rerank."""

from fastapi import APIRouter, Request, Response
from starlette.types import Send

from pd_master.api.bodies import body_spec, in_thread
from pd_master.api.dialects.pooling import EmbeddingRequest, PoolingRequestBody, RerankRequest
from pd_master.api.handler import RequestHandler, Serving
from pd_master.api.responses import encode_json_in_slices

_ROUTES: dict[str, tuple[type[PoolingRequestBody], str]] = {
    "/v1/embeddings": (EmbeddingRequest, "Turn texts into vectors"),
    **dict.fromkeys(["/v1/rerank", "/v2/rerank", "/rerank"], (RerankRequest, "Sort documents by relevance to a query")),
}


class PoolingHandler(RequestHandler):
    def __init__(self, serving: Serving, request: Request, schema: type[PoolingRequestBody]) -> None:
        super().__init__(serving, request)
        self._schema = schema
        self.trace.generates = False

    async def respond(self, data: bytes, send: Send) -> None:
        body = await self.parse(data, self._schema)
        model = await self.use_model(body.model, body.task)
        service, context_tokens = model.pooling, model.processor.context_tokens
        assert service is not None
        model.cluster.require_queue_space(self.tenant.name)
        texts = await in_thread(len(data), body.tokenize, service, context_tokens)
        vectors = await service.pool(texts, context_tokens, body.priority, self.tenant, self.trace)

        def encode() -> str:
            return encode_json_in_slices(body.reply(vectors, service, self.trace), depth=2)

        await self.send_json(await in_thread(vectors.nbytes, encode), send)


def pooling_routes(serving: Serving) -> APIRouter:
    routes = APIRouter()

    def add(path: str, schema: type[PoolingRequestBody], summary: str) -> None:
        @routes.post(path, summary=summary, openapi_extra=body_spec(schema))
        async def pool(request: Request) -> Response:
            return PoolingHandler(serving, request, schema)

    for path, (schema, summary) in _ROUTES.items():
        add(path, schema, summary)
    return routes
