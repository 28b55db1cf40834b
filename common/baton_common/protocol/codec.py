"""Typed messages as versioned JSON, for every link between Baton's processes."""

from typing import Any, Generic, TypeVar

import ujson
from pydantic import TypeAdapter, ValidationError

PROTOCOL_VERSION = 13

Message = TypeVar("Message")


class ProtocolError(Exception):
    """The peer sent something that it should not have. Only that connection is closed."""


class MessageCodec(Generic[Message]):
    def __init__(self, message_type: Any) -> None:
        self._adapter: TypeAdapter[Message] = TypeAdapter(message_type)

    def encode(self, message: Message) -> bytes:
        body = self._adapter.dump_python(message, mode="json")
        return ujson.dumps({"protocol": PROTOCOL_VERSION, "message": body}).encode()

    def decode(self, data: object) -> Message:
        if not isinstance(data, bytes):
            raise ProtocolError("a message must be bytes")
        try:
            envelope = ujson.loads(data)
            version, body = envelope["protocol"], envelope["message"]
        except (ValueError, TypeError, KeyError) as error:
            raise ProtocolError("not a Baton message") from error
        if version != PROTOCOL_VERSION:
            raise ProtocolError(f"protocol differs: expected {PROTOCOL_VERSION}, got {version!r:.20}")
        try:
            return self._adapter.validate_python(body)
        except ValidationError as error:
            problem = error.errors()[0]
            raise ProtocolError(f"malformed message at {problem['loc']}: {problem['msg']}") from error
