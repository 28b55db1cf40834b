"""The master's web application."""

from http import HTTPStatus
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from pd_master.api import cors, openapi
from pd_master.api.cluster_routes import cluster_routes
from pd_master.api.encoding import error_response, json_response
from pd_master.api.generation_routes import generation_routes
from pd_master.api.request_ids import RequestIds
from pd_master.api.token_routes import token_routes
from pd_master.errors import RequestError
from pd_master.service import Service


def create_app(service: Service, expected_nodes: int, allowed_origins: str | None) -> ASGIApp:
    app = FastAPI(title="Baton", version=version("baton-serve"), openapi_url=None)
    app.include_router(generation_routes(service))
    app.include_router(token_routes(service))
    app.include_router(cluster_routes(service, expected_nodes))
    description = openapi.describe(app)

    @app.get("/openapi.json")
    async def openapi_document() -> Response:
        return json_response(description)

    for error_type in (RequestError, HTTPException, Exception):
        app.add_exception_handler(error_type, _in_openai_shape)
    return RequestIds(cors.allowing(allowed_origins, app))


async def _in_openai_shape(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestError):
        return error_response(error)
    if isinstance(error, HTTPException):
        status = HTTPStatus(error.status_code)
        message = f"{status.phrase}: {request.method} {request.scope['path']}"
        response = error_response(RequestError(status.value, status.name.lower(), message))
        response.headers.update(error.headers or {})
        return response
    return error_response(RequestError(500, "internal_error", "The server failed; its log says why."))
