"""`/openapi.json`. The routes read their bodies themselves, so FastAPI is told what those are."""

from fastapi import FastAPI

from pd_master.api.bodies import JsonBody
from pd_master.api.responses import Json

_ERROR = {
    "description": 'An error: {"error": {"message", "type", "param", "code"}}',
    "content": {"application/json": {}},
}


def takes(schema: type[JsonBody]) -> Json:
    """For a route's `openapi_extra`."""
    body = schema.model_json_schema(ref_template="#/components/schemas/{model}")
    return {
        "requestBody": {"required": True, "content": {"application/json": {"schema": body}}},
        "responses": {"4XX": _ERROR, "5XX": _ERROR},
    }


def describe(app: FastAPI) -> Json:
    """Moves the definitions that each body brings to where its references point."""
    document = app.openapi()
    shared = document.setdefault("components", {}).setdefault("schemas", {})
    for operation in (operation for path in document["paths"].values() for operation in path.values()):
        if "requestBody" in operation:
            shared |= operation["requestBody"]["content"]["application/json"]["schema"].pop("$defs", {})
    return document
