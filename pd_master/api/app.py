"""The master's web application."""

from importlib.metadata import version

from fastapi import FastAPI, Response
from fastapi.routing import APIRoute
from starlette.types import ASGIApp

from baton_common.net.cluster_token import ClusterToken
from baton_common.protocol.messages import DRAIN_PATH, ROLE_PATH, SCALE_PATH
from baton_common.settings import MasterSettings
from pd_master.api import openapi
from pd_master.api.middleware import ApiKeyMiddleware, OriginMiddleware, RawSendMiddleware, RequestIdMiddleware
from pd_master.api.responses import json_response, shape_errors
from pd_master.api.routes.cluster import cluster_routes, scale_routes
from pd_master.api.routes.generation import generation_routes
from pd_master.api.routes.page import page_routes
from pd_master.api.routes.tokenize import token_routes
from pd_master.cluster.launcher_link import LauncherLink
from pd_master.serving.service import GenerationService

_FOR_PROBES = {"/health", "/readiness", "/liveness", "/metrics"}


def create_app(
    service: GenerationService,
    settings: MasterSettings,
    token: ClusterToken,
    expected_nodes: int,
    launcher: LauncherLink | None,
    *,
    on_loopback: bool,
) -> ASGIApp:
    app = FastAPI(title="Baton", version=version("baton-serve"), openapi_url=None)
    app.include_router(generation_routes(service))
    app.include_router(token_routes(service))
    app.include_router(cluster_routes(service, token, expected_nodes))
    app.include_router(scale_routes(service, token, launcher))
    app.include_router(page := page_routes(needs_key=settings.api_key is not None))
    description = openapi.describe(app)

    @app.get("/openapi.json")
    async def openapi_document() -> Response:
        return json_response(description)

    shape_errors(app)
    open_paths = _FOR_PROBES | {route.path for route in page.routes if isinstance(route, APIRoute)}
    if token:  # it is the stronger secret
        open_paths |= {DRAIN_PATH, ROLE_PATH, SCALE_PATH}
    guarded = ApiKeyMiddleware(app, settings.api_key, open_paths) if settings.api_key else app
    return RawSendMiddleware(RequestIdMiddleware(OriginMiddleware(guarded, settings, on_loopback=on_loopback)))
