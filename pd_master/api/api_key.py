"""Asks clients for `--api-key`, on every route that is not named as open."""

import hashlib
import hmac
from collections.abc import Container, Sequence

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from pd_master.api.encoding import error_response
from pd_master.errors import RequestError


class ApiKey:
    def __init__(self, app: ASGIApp, keys: Sequence[str], open_paths: Container[str]) -> None:
        self._app = app
        # Digests are compared, so that not even a key's length shows in the timing.
        self._digests = [hashlib.sha256(key.encode()).digest() for key in keys]
        self._open_paths = open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in self._open_paths or self._is_in(Headers(scope=scope)):
            await self._app(scope, receive, send)
            return
        message = "The API key is missing or wrong; send it as `Authorization: Bearer KEY`."
        refusal = error_response(RequestError(401, "invalid_api_key", message))
        refusal.headers["WWW-Authenticate"] = "Bearer"
        await refusal(scope, receive, send)

    def _is_in(self, headers: Headers) -> bool:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        digest = hashlib.sha256(key.strip().encode("latin-1")).digest()
        return any(hmac.compare_digest(digest, each) for each in self._digests) and scheme.lower() == "bearer"
