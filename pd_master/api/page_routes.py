"""The live page. Its files hold nothing of the cluster's, so they need no API key; the page asks for that."""

from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter, Response

_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def page_routes(*, needs_key: bool) -> APIRouter:
    routes = APIRouter(include_in_schema=False)

    def add(path: str, content: bytes, media_type: str) -> None:
        @routes.api_route(path, methods=["GET", "HEAD"])
        async def page_file() -> Response:
            return Response(content, headers=_HEADERS, media_type=media_type)

    for file in (files("pd_master") / "page").iterdir():
        if file.name == "index.html":
            body = b"<body data-needs-key>" if needs_key else b"<body>"
            add("/", file.read_bytes().replace(b"<body>", body), "text/html")
        elif media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix):
            add(f"/page/{file.name}", file.read_bytes(), media_type)
    return routes
