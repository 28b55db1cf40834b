"""Gives every error of a web application OpenAI's shape."""

from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from pd_master.api.encoding import error_response
from pd_master.errors import RequestError


def shape_errors(app: FastAPI) -> None:
    for error_type in (RequestError, HTTPException, Exception):
        app.add_exception_handler(error_type, _in_openai_shape)


async def _in_openai_shape(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestError):
        return error_response(error)
    if isinstance(error, HTTPException):
        status = HTTPStatus(error.status_code)
        message = f"{status.phrase}: {request.method} {request.scope['path']}"
        response = error_response(RequestError(status.value, status.name.lower(), message))
        response.headers.update(error.headers or {})
        return response
    return error_response(RequestError(500, "internal_error", "The server failed; its log says why."))
