"""Lets the pages of the origins in `--allowed-origins` read the API's replies."""

import re

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from common.errors import SetupError


def allowing(origins: str | None, app: ASGIApp) -> ASGIApp:
    allowed = [_as_browsers_send_it(origin) for origin in (origins or "").replace(",", " ").split()]
    for origin in allowed:
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*]+", origin):
            raise SetupError(f"--allowed-origins takes origins such as https://example.com, or *, not {origin!r}.")
    if not allowed:
        return app
    exposed = ["X-Request-Id", "Retry-After"]
    return CORSMiddleware(app, allowed, allow_methods=["GET", "POST"], allow_headers=["*"], expose_headers=exposed)


def _as_browsers_send_it(origin: str) -> str:
    origin = origin.rstrip("/").lower()
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")
