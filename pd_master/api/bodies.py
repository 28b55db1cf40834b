"""Reads a JSON body into its schema, or says which field is wrong.

The threads that parse and tokenize requests. Bodies of each size have their own, so none waits for a larger one.
"""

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
from pd_master.serving.service import GenerationService

MAX_BODY_BYTES = 16 << 20
_MAX_MEDIA_BODY_BYTES = 64 << 20
_SILENCE_TIMEOUT_S = 60.0
Result = TypeVar("Result")

_SMALL_BYTES, _MEDIUM_BYTES = 32 << 10, 1 << 20
_CORES = os.cpu_count() or 1
# Tokenizing takes about a hundred bytes for each character, so these also bound the memory.
_FOR_MEDIUM = ThreadPoolExecutor(min(max(1, _CORES // 2), 8), "medium-bodies")
_FOR_LARGE = ThreadPoolExecutor(min(max(1, _CORES // 8), 4), "large-bodies")


class JsonBody(BaseModel):
    """A null is the same as leaving the field out, 5.0 is 5, no other type is coerced, and unknown fields pass."""

    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {
            name: int(value) if isinstance(value, float) and value.is_integer() else value
            for name, value in data.items()
            if value is not None
        }


Body = TypeVar("Body", bound=JsonBody)


def body_limit_bytes(service: GenerationService) -> int:
    return _MAX_MEDIA_BODY_BYTES if service.media.processor else MAX_BODY_BYTES


async def read_body(request: Request, limit_bytes: int = MAX_BODY_BYTES) -> bytes:
    body, chunks = bytearray(), request.stream()
    try:
        while chunk := await asyncio.wait_for(anext(chunks, b""), _SILENCE_TIMEOUT_S):
            body += chunk
            if len(body) > limit_bytes:
                raise RequestError(413, "body_too_large", f"The body is larger than {limit_bytes:,} bytes.")
    except TimeoutError:
        raise RequestError(408, "body_timeout", "The rest of the body did not arrive.") from None
    return bytes(body)


async def disconnect(receive: Receive) -> None:
    """Returns once the client has gone. Its body must have been read."""
    while (await receive())["type"] != "http.disconnect":
        pass


def _check_value_count(data: bytes, context_tokens: int) -> None:
    """The parser holds the GIL for as long as it builds values, and every stream would wait for it."""
    for name, marks, limit in (
        ("commas", b",", 1_000_000 + context_tokens),
        ("colons and opening brackets", b":[{", 150_000 + context_tokens),  # an object or a list costs more
    ):
        if sum(data.count(mark) for mark in marks) > limit:
            raise RequestError(413, "body_too_large", f"The body has more than {limit} {name}.")


def parse_body(data: bytes, schema: type[Body], context_tokens: int) -> Body:
    """Slow for a large body, so it is for another thread than the event loop's."""
    _check_value_count(data, context_tokens)
    if not data:
        raise invalid(None, "This route needs a JSON object as its body.", "invalid_json")
    try:
        content = from_json(data.decode(json.detect_encoding(data)), allow_inf_nan=False)
    except ValueError as error:
        hint = " Half of a surrogate pair is no character." if "hex escape" in str(error) else ""
        raise invalid(None, f"The body is not valid JSON: {error}.{hint}", "invalid_json") from error
    if not isinstance(content, dict):
        raise invalid(None, "The body must be a JSON object.", "invalid_json")
    try:
        return schema.model_validate(content)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"])
        complaint = "Input should be an object" if problem["type"] == "model_type" else problem["msg"]
        raise invalid(field.lstrip(".")[:200] or None, complaint.removeprefix("Value error, ")) from error


async def in_thread(body_bytes: int, work: Callable[..., Result], *arguments: object) -> Result:
    executor = None if body_bytes <= _SMALL_BYTES else _FOR_MEDIUM if body_bytes <= _MEDIUM_BYTES else _FOR_LARGE
    return await asyncio.get_running_loop().run_in_executor(executor, work, *arguments)
