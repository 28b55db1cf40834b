"""Reads a request's JSON body and validates it against its schema, or says which field is wrong."""

import asyncio
import json
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from fastapi import Request
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import from_json
from starlette.types import Receive

from pd_master.errors import RequestError, invalid

MAX_BODY_BYTES = 16 << 20
_MAX_MEDIA_BODY_BYTES = 64 << 20
_SILENCE_TIMEOUT_S = 60.0

_SMALL_BYTES, _MEDIUM_BYTES = 32 << 10, 1 << 20
_CORES = os.cpu_count() or 1
# Tokenizing takes about a hundred bytes for each character, so the sizes of these pools also bound the memory.
_MEDIUM_POOL = ThreadPoolExecutor(min(max(1, _CORES // 2), 8), "medium-bodies")
_LARGE_POOL = ThreadPoolExecutor(min(max(1, _CORES // 8), 4), "large-bodies")

Result = TypeVar("Result")
Body = TypeVar("Body", bound="JsonBody")


class JsonBody(BaseModel):
    """A null is the same as leaving the field out, 5.0 is 5, no other type is coerced, and unknown fields pass."""

    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _normalize(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {
            name: int(value) if isinstance(value, float) and value.is_integer() else value
            for name, value in data.items()
            if value is not None
        }


def body_limit_bytes(takes_media: bool) -> int:
    return _MAX_MEDIA_BODY_BYTES if takes_media else MAX_BODY_BYTES


async def read_body(request: Request, limit_bytes: int) -> bytes:
    body, chunks = bytearray(), request.stream()
    try:
        while chunk := await asyncio.wait_for(anext(chunks, b""), _SILENCE_TIMEOUT_S):
            body += chunk
            if len(body) > limit_bytes:
                raise RequestError(413, "body_too_large", f"The body is larger than {limit_bytes:,} bytes.")
    except TimeoutError:
        raise RequestError(408, "body_timeout", "The rest of the body did not arrive.") from None
    return bytes(body)


async def wait_for_disconnect(receive: Receive) -> None:
    """Returns once the client has disconnected. The request's body must have been read already."""
    while (await receive())["type"] != "http.disconnect":
        pass


def check_value_count(data: bytes, context_tokens: int) -> None:
    """Limits the number of JSON values: the parser holds the GIL while it builds them, which stalls every stream."""
    for name, characters, limit in (
        ("commas", b",", 1_000_000 + context_tokens),
        ("colons and opening brackets", b":[{", 150_000 + context_tokens),  # an object or a list costs more
    ):
        if sum(data.count(character) for character in characters) > limit:
            raise RequestError(413, "body_too_large", f"The body has more than {limit} {name}.")


def parse_json(text: str) -> Any:
    """Parses a client's JSON. Raises ValueError for NaN, a lone surrogate or more than about 200 levels of nesting.

    `json` and `ujson` accept all three, and checking their result afterwards takes several times as long as this.
    """
    return from_json(text, allow_inf_nan=False)


def parse_body(data: bytes, schema: type[Body], context_tokens: int) -> Body:
    """This is slow for a large body, so call it through `in_thread`."""
    check_value_count(data, context_tokens)
    if not data:
        raise invalid(None, "This route needs a JSON object as its body.", "invalid_json")
    try:
        content = parse_json(data.decode(json.detect_encoding(data)))
    except ValueError as error:
        hint = " A \\u escape may be half of a surrogate pair." if "hex escape" in str(error) else ""
        raise invalid(None, f"The body is not valid JSON: {error}.{hint}", "invalid_json") from error
    if not isinstance(content, dict):
        raise invalid(None, "The body must be a JSON object.", "invalid_json")
    try:
        return schema.model_validate(content)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"])
        message = "Input should be an object" if first["type"] == "model_type" else first["msg"]
        raise invalid(field.lstrip(".")[:200] or None, message.removeprefix("Value error, ")) from error


async def in_thread(body_bytes: int, work: Callable[..., Result], *arguments: object) -> Result:
    """Runs the work on a thread pool chosen by the body's size, so that no body waits behind much larger ones."""
    executor = None if body_bytes <= _SMALL_BYTES else _MEDIUM_POOL if body_bytes <= _MEDIUM_BYTES else _LARGE_POOL
    return await asyncio.get_running_loop().run_in_executor(executor, work, *arguments)


def body_spec(schema: type[JsonBody]) -> dict[str, Any]:
    """Returns a route's `openapi_extra`. The routes read their bodies themselves, so FastAPI cannot infer it."""
    body = schema.model_json_schema(ref_template="#/components/schemas/{model}")
    description = 'An error: {"error": {"message", "type", "param", "code"}}'
    error = {"description": description, "content": {"application/json": {}}}
    return {
        "requestBody": {"required": True, "content": {"application/json": {"schema": body}}},
        "responses": {"4XX": error, "5XX": error},
    }
