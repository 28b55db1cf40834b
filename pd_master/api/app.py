"""The master's web application: its routes, wrapped in middleware."""

from importlib.metadata import version

from fastapi import APIRouter, FastAPI, Response
from fastapi.routing import APIRoute
from starlette.types import ASGIApp

from baton_common.net.cluster_token import ClusterToken
from baton_common.protocol.messages import DRAIN_PATH, ROLE_PATH, SCALE_PATH, UPDATE_PATH
from baton_common.settings import MasterSettings
from pd_master.api.api_keys import ApiKeys
from pd_master.api.middleware import ApiKeyMiddleware, OriginMiddleware, RequestIdMiddleware
from pd_master.api.responses import Json, add_error_handlers, json_response
from pd_master.api.routes.page import page_routes

_PROBE_PATHS = {"/health", "/readiness", "/liveness", "/metrics"}
_CONTROL_PATHS = {DRAIN_PATH, ROLE_PATH, SCALE_PATH, UPDATE_PATH}


def create_app(
    routes: list[APIRouter], settings: MasterSettings, keys: ApiKeys, token: ClusterToken, *, on_loopback: bool
) -> ASGIApp:
    app = FastAPI(title="Baton", version=version("baton-serve"), openapi_url=None)
    page = page_routes(needs_key=settings.needs_key)
    for router in (*routes, page):
        app.include_router(router)
    document = _build_openapi(app)

    @app.get("/openapi.json")
    async def openapi_document() -> Response:
        return json_response(document)

    add_error_handlers(app)
    open_paths = _PROBE_PATHS | {route.path for route in page.routes if isinstance(route, APIRoute)}
    if token:  # these routes ask for the cluster token, which is a stronger secret than the API key
        open_paths |= _CONTROL_PATHS
    guarded = ApiKeyMiddleware(app, keys, open_paths, _CONTROL_PATHS) if settings.needs_key else app
    return RequestIdMiddleware(OriginMiddleware(guarded, settings, on_loopback=on_loopback))


def _build_openapi(app: FastAPI) -> Json:
    """Each body's schema brings its own `$defs`. They move to `components`, where its references point."""
    document = app.openapi()
    shared = document.setdefault("components", {}).setdefault("schemas", {})
    for operation in (operation for path in document["paths"].values() for operation in path.values()):
        if "requestBody" in operation:
            shared |= operation["requestBody"]["content"]["application/json"]["schema"].pop("$defs", {})
    return document
