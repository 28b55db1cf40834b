"""The config server, for service discovery: masters announce themselves to it, and nodes ask it for the masters.

It keeps nothing but what it has heard in the last seconds, so it can die or be replaced at any time.
"""

import logging
import signal
import socket
from dataclasses import replace
from time import monotonic

import uvloop
from fastapi import FastAPI, Request, Response

from baton_common.errors import SetupError
from baton_common.net.cluster_token import ClusterToken
from baton_common.net.discovery import ANNOUNCE_PATH, INTERVAL_S, LIST_PATH, MASTER_LIST, MasterList
from baton_common.net.endpoint import HttpEndpoint
from baton_common.net.listeners import local_address
from baton_common.settings import TlsSettings
from pd_master.api.bodies import JsonBody, parse_body
from pd_master.api.cluster_auth import ClusterTokenAuth
from pd_master.api.responses import add_error_handlers, json_response
from pd_master.api.server import WebServer, stop_signals
from pd_master.errors import RequestError, invalid

logger = logging.getLogger(__name__)

_FORGET_AFTER_S = 10 * INTERVAL_S
_MAX_MASTERS = 256


class MasterAnnouncement(JsonBody):
    url: str


class MasterDirectory:
    def __init__(self) -> None:
        self._heard_at: dict[str, float] = {}

    def add(self, url: str, now: float) -> None:
        if url not in (known := self.listing(now).masters):
            if len(known) >= _MAX_MASTERS:
                raise RequestError(429, "too_many_masters", f"{_MAX_MASTERS} masters are listed already.")
            logger.info("listing the master at %s", url)
        self._heard_at[url] = now

    def listing(self, now: float) -> MasterList:
        self._heard_at = {url: at for url, at in self._heard_at.items() if now - at <= _FORGET_AFTER_S}
        return MasterList(tuple(self._heard_at))


def create_app(token: ClusterToken) -> FastAPI:
    app, auth, directory = FastAPI(openapi_url=None), ClusterTokenAuth(token), MasterDirectory()
    add_error_handlers(app)

    async def listing(_: bytes) -> bytes:
        return MASTER_LIST.encode(directory.listing(monotonic()))

    @app.post(ANNOUNCE_PATH)
    async def announce(request: Request) -> Response:
        async def handle(body: bytes) -> bytes:
            directory.add(_reachable_url(parse_body(body, MasterAnnouncement, 0).url, request), monotonic())
            return await listing(body)

        return await auth(request, handle)

    @app.post(LIST_PATH)
    async def masters(request: Request) -> Response:
        return await auth(request, listing)

    @app.get("/health")
    async def health() -> Response:
        return json_response({"status": "ready"})

    return app


def run_config_server(listener: socket.socket, tls: TlsSettings, token: ClusterToken) -> signal.Signals:
    async def serve() -> signal.Signals:
        async with server.running(listener):
            return await stop_signals().get()

    server = WebServer(create_app(token), tls)
    logger.info("listening at %s", HttpEndpoint(local_address(listener), tls.tls_cert is not None))
    return uvloop.run(serve())


def _reachable_url(url: str, request: Request) -> str:
    """A master that listens on every interface is listed under the address that it called from."""
    try:
        endpoint = HttpEndpoint.parse(url, "it")
    except SetupError as error:
        raise invalid("url", str(error)) from error
    if endpoint.address.host in ("0.0.0.0", "::") and request.client is not None:
        endpoint = replace(endpoint, address=endpoint.address._replace(host=request.client.host))
    return str(endpoint)
