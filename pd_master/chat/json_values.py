"""JSON as a model reads and writes it: the names of its types, and text that keeps its own characters."""

import json
from typing import Any

JSON_TYPES = "string", "number", "boolean", "null", "array", "object"
_TYPE_NAMES = {str: "string", int: "number", float: "number", bool: "boolean", type(None): "null", dict: "object"}


def json_type(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "array")


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def escaped(text: str) -> str:
    """Returns the text as it stands between a JSON string's quotes."""
    return to_json(text)[1:-1]
