"""Encodes JSON responses, and gives every error OpenAI's shape, or Anthropic's on the routes of that API."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, TypeAlias

import ujson
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from pd_master.errors import RequestError

Json: TypeAlias = dict[str, Any]

_SLICE_ITEMS = 256
_ANTHROPIC_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def encode_json(content: Any) -> str:
    """The result is ASCII, since some clients also split lines at U+2028 and U+0085."""
    return ujson.dumps(content, escape_forward_slashes=False)


def encode_json_in_slices(content: Any, depth: int = 4) -> str:
    """Encodes in many short calls, so other threads get the GIL. `depth` is how deep the reply's long lists lie."""
    if depth and isinstance(content, dict):
        return (
            "{"
            + ",".join(f"{encode_json(key)}:{encode_json_in_slices(v, depth - 1)}" for key, v in content.items())
            + "}"
        )
    if depth and isinstance(content, list):
        return "[" + ",".join(encode_json_in_slices(item, depth - 1) for item in content) + "]"
    if isinstance(content, list):
        slices = (content[at : at + _SLICE_ITEMS] for at in range(0, len(content), _SLICE_ITEMS))
        return "[" + ",".join(encode_json(items)[1:-1] for items in slices) + "]"
    return encode_json(content)


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encode_json(content), status, headers, "application/json")


def error_body(error: RequestError) -> Json:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    if error.status == 429:
        kind = "rate_limit_error"
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


def anthropic_error_body(error: RequestError) -> Json:
    """Claude Code compacts its conversation when it reads that the prompt is too long."""
    kind = _ANTHROPIC_ERRORS.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    message = f"prompt is too long: {error.message}" if error.code == "context_length_exceeded" else error.message
    return {"type": "error", "error": {"type": kind, "message": message, "param": error.param, "code": error.code}}


def error_body_at(path: str, error: RequestError) -> Json:
    return anthropic_error_body(error) if path.startswith("/v1/messages") else error_body(error)


def error_response(error: RequestError, body: Json | None = None, headers: Mapping[str, str] | None = None) -> Response:
    retry = {"retry-after": "1"} if error.status in (429, 503) else {}
    return json_response(body or error_body(error), error.status, {**retry, **(headers or {})})


def add_error_handlers(app: FastAPI) -> None:
    for error_type in (RequestError, HTTPException, Exception):
        app.add_exception_handler(error_type, _error_reply)


async def _error_reply(request: Request, raised: Exception) -> Response:
    error, headers = RequestError(500, "internal_error", "The server failed; its log says why."), None
    if isinstance(raised, RequestError):
        error = raised
    elif isinstance(raised, HTTPException):
        status, headers = HTTPStatus(raised.status_code), raised.headers
        message = f"{status.phrase}: {request.method} {request.scope['path']}"
        error = RequestError(status.value, status.name.lower(), message)
    return error_response(error, error_body_at(request.scope["path"], error), headers)
