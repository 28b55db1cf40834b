"""A way past the middleware for a stream's events. It has only headers to add, and every token would pay for it."""

from typing import cast

from starlette.types import ASGIApp, Receive, Scope, Send

_KEY = "baton.send"


class Shortcut:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[_KEY] = send
        await self._app(scope, receive, send)


def servers_own_send(scope: Scope) -> Send:
    return cast(Send, scope[_KEY])
