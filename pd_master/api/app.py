"""The master's web application."""

from importlib.metadata import version

from fastapi import FastAPI, Response
from fastapi.routing import APIRoute
from starlette.types import ASGIApp

from common.cluster_token import ClusterToken
from common.messages import DRAIN_PATH, ROLE_PATH, SCALE_PATH
from common.settings import MasterSettings
from pd_master.api import openapi
from pd_master.api.api_key import ApiKey
from pd_master.api.cluster_routes import cluster_routes
from pd_master.api.encoding import json_response
from pd_master.api.failures import shape_errors
from pd_master.api.generation_routes import generation_routes
from pd_master.api.origins import OriginCheck
from pd_master.api.page_routes import page_routes
from pd_master.api.request_ids import RequestIds
from pd_master.api.scale_routes import scale_routes
from pd_master.api.shortcut import Shortcut
from pd_master.api.token_routes import token_routes
from pd_master.launcher import Launcher
from pd_master.service import Service

_FOR_PROBES = {"/health", "/readiness", "/liveness", "/metrics"}


def create_app(
    service: Service,
    settings: MasterSettings,
    token: ClusterToken,
    expected_nodes: int,
    launcher: Launcher | None,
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
    guarded = ApiKey(app, settings.api_key, open_paths) if settings.api_key else app
    return Shortcut(RequestIds(OriginCheck(guarded, settings, on_loopback=on_loopback)))
