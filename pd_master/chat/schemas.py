"""What Baton needs to know of the JSON schema of a function's parameters. What is malformed is left to llguidance."""

import json
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TypeAlias
from urllib.parse import unquote

from pd_master.chat.json_values import JSON_TYPES, json_type
from pd_master.errors import invalid, unenforceable

Schema: TypeAlias = dict[str, Any]

# A schema with one of these keywords decides for itself whether unlisted arguments are allowed.
_NAMING_KEYWORDS = "additionalProperties", "unevaluatedProperties", "const", "enum"
_STRING_KEYWORDS = {"format", "maxLength", "minLength", "pattern", "allOf", "not"}
_WHOLE_OBJECT_KEYWORDS = {"$ref", "allOf", "anyOf", "oneOf", "not", "if", "const", "enum", "patternProperties"} | {
    *("minProperties", "maxProperties", "propertyNames", "dependentRequired", "dependentSchemas")
}
_REFERENCE_PAST_DEFINITIONS = re.compile(r'"\$ref": "(?!#/\$defs/|#/definitions/)')


def closed(parameters: Schema) -> Schema:
    """A function takes only the arguments that it lists, though a schema allows others unless it says no.

    `additionalProperties` sees only the names beside it, so those of the schema's other parts are repeated there.
    """
    if parameters.get("type", "object") != "object":
        raise invalid("tools", "the type of a function's parameters must be object")
    parts = list(_parts(parameters, parameters, strict=True))
    if any(part.get(keyword, False) is not False for part in parts for keyword in _NAMING_KEYWORDS):
        return {"type": "object", **parameters}
    result = {"type": "object", **parameters, "additionalProperties": False}
    if "additionalProperties" not in parameters:
        names = [name for part in parts for name in (*_keyword(part, "properties", dict), *required_by(part))]
        patterns = [pattern for part in parts for pattern in _keyword(part, "patternProperties", dict)]
        for keyword, keys in (("properties", names), ("patternProperties", patterns)):
            if keys and isinstance(own := parameters.get(keyword, {}), dict):
                result[keyword] = dict.fromkeys(keys, True) | own
    return result


def is_flat(parameters: Schema) -> bool:
    """Whether the schema is no more than a list of arguments, so that each can be enforced alone."""
    has_names = parameters.get("additionalProperties", False) is False or _keyword(parameters, "properties", dict)
    is_object = parameters.get("type", "object") == "object" and not _WHOLE_OBJECT_KEYWORDS & parameters.keys()
    return bool(has_names) and is_object and not _REFERENCE_PAST_DEFINITIONS.search(json.dumps(parameters))


def required_by(schema: Schema) -> list[str]:
    return [name for name in _keyword(schema, "required", list) if isinstance(name, str)]


def argument_names(parameters: Schema) -> list[str]:
    return list(dict.fromkeys([*_keyword(parameters, "properties", dict), *required_by(parameters)]))


def of_argument(parameters: Schema, name: str) -> Schema:
    """Returns one argument's schema as a document of its own, with the definitions that it may refer to."""
    own = _keyword(parameters, "properties", dict).get(name, True)
    targets = ("$defs", "definitions") if "$ref" in json.dumps(own) else ()
    return {"allOf": [own]} | {keyword: parameters[keyword] for keyword in targets if keyword in parameters}


def argument_parts(parameters: Schema, name: str) -> list[Schema]:
    """Returns every schema that describes an argument's value."""
    own = [_keyword(part, "properties", dict).get(name) for part in _parts(parameters, parameters)]
    return list(_parts({"anyOf": own}, parameters))[1:]


def types_in(parts: list[Schema]) -> set[str]:
    types: set[str] = set()
    for part in parts:
        named = _keyword(part, "type", list) or [part.get("type")]
        types.update(name.replace("integer", "number") for name in named if isinstance(name, str))
        types.update(map(json_type, choices_in([part])))
    return types or set(JSON_TYPES)


def choices_in(parts: list[Schema]) -> list[Any]:
    return [value for part in parts for value in ([part["const"]] if "const" in part else _keyword(part, "enum", list))]


def is_plain_text(parts: list[Schema]) -> bool:
    """Whether a value is any string or one of some, or else null, which a grammar can enforce without JSON's quotes."""
    return types_in(parts) - {"null"} == {"string"} and not any(_STRING_KEYWORDS & part.keys() for part in parts)


def _parts(schema: Schema, root: Schema, *, strict: bool = False) -> Iterator[Schema]:
    """Yields the schema and each subschema for the same value. If `strict`, a reference must lead somewhere."""
    waiting, seen = deque([schema]), set()
    while waiting:
        if isinstance(part := waiting.popleft(), dict) and id(part) not in seen:
            seen.add(id(part))
            yield part
            if isinstance(reference := part.get("$ref"), str):
                waiting.append(_resolve(reference, root))
                if strict and waiting[-1] is None:
                    problem = f"the $ref {reference!r:.200} is no pointer into the parameters, such as #/$defs/Name"
                    raise unenforceable("tools", problem)
            for keyword in ("allOf", "anyOf", "oneOf"):
                waiting += _keyword(part, keyword, list)


def _resolve(reference: str, root: Schema) -> Any:
    start, *steps = unquote(reference).split("/")
    if start == "#":
        with suppress(LookupError, TypeError, ValueError):
            target: Any = root
            for step in steps:
                target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
            return target
    return None


def _keyword(schema: Schema, keyword: str, kind: type) -> Any:
    return value if isinstance(value := schema.get(keyword), kind) else kind()
