"""ASGI middleware for the API key, the origin check and request ids."""

import ipaddress
import re
import secrets
import socket
from collections.abc import Container, Iterable
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from baton_common.errors import SetupError
from baton_common.settings import MasterSettings
from pd_master.api.api_keys import ApiKeys
from pd_master.api.fields.unsupported import IGNORED_HEADER
from pd_master.api.responses import error_body_at, error_response
from pd_master.errors import RequestError
from pd_master.serving.tenants import OPERATOR, Tenant

# No public DNS has these suffixes. A container on a laptop reaches its host by the last two.
_LOCAL_SUFFIXES = ".localhost", ".docker.internal", ".containers.internal"
_EXPOSED_HEADERS = ["X-Request-Id", "Retry-After", IGNORED_HEADER]
MAX_ID_CHARACTERS = 256


def tenant_of(request: Request) -> Tenant:
    tenant: Tenant = getattr(request.state, "tenant", OPERATOR)
    return tenant


class ApiKeyMiddleware:
    """Asks for an API key on every path except `open_paths`, and for an admin's on `admin_paths`."""

    def __init__(self, app: ASGIApp, keys: ApiKeys, open_paths: Container[str], admin_paths: Container[str]) -> None:
        self._app = app
        self._keys = keys
        self._open_paths = open_paths
        self._admin_paths = admin_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"] not in self._open_paths and (error := self._identify(scope)):
            headers = {"WWW-Authenticate": "Bearer"} if error.status == 401 else {}
            await error_response(error, error_body_at(scope["path"], error), headers)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _identify(self, scope: Scope) -> RequestError | None:
        headers = Headers(scope=scope)
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        given = bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        tenants = ((self._keys.tenant_of(key.encode("latin-1")), key) for key in map(str.strip, given))
        tenant, key = next((each for each in tenants if each[0]), (None, ""))
        if tenant is None:
            message = "The API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`."
            return RequestError(401, "invalid_api_key", message)
        if scope["path"] in self._admin_paths and not tenant.policy.admin:
            return RequestError(403, "forbidden_key", "Only an admin's key may change the cluster.")
        scope.setdefault("state", {}).update(tenant=tenant, api_key=key)
        return None


class OriginMiddleware:
    """Keeps web pages away from the API, except the master's own and those of `--allowed-origins`.

    A browser lets any page send a request to any address, even loopback, and only hides the reply. It names the page in
    `Origin`, so such a request is refused. A page can also make its own name resolve to 127.0.0.1 and pass for ours
    (DNS rebinding). That name then stands in `Host`, which is checked where only loopback guards the server.
    """

    def __init__(self, app: ASGIApp, settings: MasterSettings, *, on_loopback: bool) -> None:
        self._allowed = _parse_origins(settings.allowed_origins)
        self._app = app
        if self._allowed:
            self._app = CORSMiddleware(
                app, self._allowed, ["GET", "POST", "DELETE"], ["*"], expose_headers=_EXPOSED_HEADERS
            )
        self._checks_host = on_loopback and not settings.needs_key
        named = ["localhost", socket.gethostname(), settings.host, settings.announce_url, *self._allowed]
        self._own_names = {_host_name(name) for name in named if name}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope)) if scope["type"] == "http" and "*" not in self._allowed else None
        await (self._app if refusal is None else error_response(refusal))(scope, receive, send)

    def _refusal(self, headers: Headers) -> RequestError | None:
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
        if self._checks_host and not self._is_own_name(_host_name(host)):
            advice = "start it with --api-key, or give --allowed-origins the URL that it is reached by"
            return RequestError(403, "forbidden_host", f"This server does not answer to {host!r:.300}; {advice}.")
        # Behind a proxy that rewrites Host, only the browser knows that the page is ours.
        if origin is None or origin in self._allowed or headers.get("sec-fetch-site") == "same-origin":
            return None
        if origin in _normalize_origins(f"{scheme}://{host}" for scheme in ("http", "https")):
            return None
        message = f"A page of {origin!r:.300} may not use this server, unless it is among its --allowed-origins."
        return RequestError(403, "forbidden_origin", message)

    def _is_own_name(self, name: str) -> bool:
        with suppress(ValueError):
            return bool(ipaddress.ip_address(name))
        return name in self._own_names or name.endswith(_LOCAL_SUFFIXES)


def _parse_origins(flag: str | None) -> list[str]:
    origins = _normalize_origins((flag or "").replace(",", " ").split())
    for origin in origins:
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*]+", origin):
            raise SetupError(f"--allowed-origins takes origins such as https://example.com, or *, not {origin!r}.")
    return origins


def _normalize_origins(origins: Iterable[str]) -> list[str]:
    lowered = (origin.rstrip("/").lower() for origin in origins)
    return [origin.removesuffix(":443" if origin.startswith("https:") else ":80") for origin in lowered]


def _host_name(address: str) -> str:
    """Returns the host name in a URL or in `HOST[:PORT]`."""
    with suppress(ValueError):
        return (urlsplit(address if "://" in address else f"//{address}").hostname or address).removesuffix(".")
    return address


class RequestIdMiddleware:
    """Gives every reply an `X-Request-Id`: the client's own, if it is safe to repeat, or a new one."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request_id = Headers(scope=scope).get("x-request-id", "")
        if not (0 < len(request_id) <= MAX_ID_CHARACTERS and request_id.isascii() and request_id.isprintable()):
            request_id = secrets.token_hex(16)
        # Middleware only adds headers, so a stream's events go around it through `raw_send`, and no token pays for it.
        scope.setdefault("state", {}).update(request_id=request_id, raw_send=send)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", request_id.encode())]
            await send(message)

        await self._app(scope, receive, send_with_id)
