"""Keeps web pages away from the API, but for the master's own and those of `--allowed-origins`.

A browser lets any page send a request to any address, this machine's included, and only hides the reply. It names the
page in `Origin`, so such a request is refused. A page can also have its own name resolve to 127.0.0.1, and so pass for
ours (DNS rebinding). That name then stands in `Host`, which is checked where nothing but loopback guards the server.
"""

import ipaddress
import re
import socket
from collections.abc import Iterable
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from common.errors import SetupError
from common.settings import MasterSettings
from pd_master.api.dialects.unsupported import IGNORED_HEADER
from pd_master.api.encoding import error_response
from pd_master.errors import RequestError

# No public DNS has these. By the last two, a container on a laptop reaches its host.
_LOCAL_SUFFIXES = ".localhost", ".docker.internal", ".containers.internal"
_EXPOSED_HEADERS = ["X-Request-Id", "Retry-After", IGNORED_HEADER]


class OriginCheck:
    def __init__(self, app: ASGIApp, settings: MasterSettings, *, on_loopback: bool) -> None:
        self._allowed = _parse_origins(settings.allowed_origins)
        self._app = app
        if self._allowed:
            self._app = CORSMiddleware(app, self._allowed, ["GET", "POST"], ["*"], expose_headers=_EXPOSED_HEADERS)
        self._checks_host = on_loopback and not settings.api_key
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
        if origin in _as_browsers_send(f"{scheme}://{host}" for scheme in ("http", "https")):
            return None
        message = f"A page of {origin!r:.300} may not use this server, unless it is among its --allowed-origins."
        return RequestError(403, "forbidden_origin", message)

    def _is_own_name(self, name: str) -> bool:
        with suppress(ValueError):
            return bool(ipaddress.ip_address(name))
        return name in self._own_names or name.endswith(_LOCAL_SUFFIXES)


def _parse_origins(flag: str | None) -> list[str]:
    origins = _as_browsers_send((flag or "").replace(",", " ").split())
    for origin in origins:
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*]+", origin):
            raise SetupError(f"--allowed-origins takes origins such as https://example.com, or *, not {origin!r}.")
    return origins


def _as_browsers_send(origins: Iterable[str]) -> list[str]:
    tidied = (origin.rstrip("/").lower() for origin in origins)
    return [origin.removesuffix(":443" if origin.startswith("https:") else ":80") for origin in tidied]


def _host_name(address: str) -> str:
    """Of a URL, or of `HOST[:PORT]`."""
    with suppress(ValueError):
        return (urlsplit(address if "://" in address else f"//{address}").hostname or address).removesuffix(".")
    return address
