"""Runs inside vLLM, whose own check of the API key skips some routes that generate, such as `/invocations`.

This folder is put on that server's search path, so it holds nothing else.
"""

import hmac
import os
from typing import Any


class VllmApiKeyMiddleware:
    def __init__(self, app: Any) -> None:
        self._app = app
        self._expected = f"Bearer {os.environ['VLLM_API_KEY']}".encode()

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        given = dict(scope.get("headers", ())).get(b"authorization", b"")
        is_public = scope["type"] == "lifespan" or scope["path"] in ("/health", "/metrics")
        if is_public or hmac.compare_digest(given, self._expected):
            await self._app(scope, receive, send)
        elif scope["type"] == "http":
            await send({"type": "http.response.start", "status": 401})
            await send({"type": "http.response.body"})
