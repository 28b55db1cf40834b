"""Serves the live dashboard. Its files hold no cluster data, so they need no API key; the page itself asks for one."""

import re
from base64 import b64encode
from hashlib import sha256
from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter, Response

_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


def page_routes(*, needs_key: bool) -> APIRouter:
    routes = APIRouter(include_in_schema=False)
    folder = files("pd_master") / "page"
    index = (folder / "index.html").read_bytes()
    headers = {
        "Content-Security-Policy": _security_policy(index),
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "no-cache",
    }

    def add(path: str, content: bytes, media_type: str) -> None:
        @routes.api_route(path, methods=["GET", "HEAD"])
        async def page_file() -> Response:
            return Response(content, headers=headers, media_type=media_type)

    add("/", index.replace(b"<body>", b"<body data-needs-key>") if needs_key else index, "text/html")
    for file in folder.iterdir():
        if media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix):
            add(f"/page/{file.name}", file.read_bytes(), media_type)
    return routes


def _security_policy(index: bytes) -> str:
    """Allows the master's own files, and the one inline script that must run before the browser can find them."""
    (inline_script,) = re.findall(rb"<script>(.*)</script>", index)
    scripts = f"'self' 'sha256-{b64encode(sha256(inline_script).digest()).decode()}'"
    return f"default-src 'self'; script-src {scripts}; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
