"""The route behind `baton scale`."""

from typing import Annotated, get_args

from fastapi import APIRouter, Request, Response
from pydantic import Field

from common.cluster_token import ClusterToken
from common.messages import SCALE_PATH, RoleName
from common.scaling import MAX_NODES
from pd_master.api.bodies import Schema, parse_body
from pd_master.api.encoding import encode
from pd_master.api.guard import Guard
from pd_master.errors import RequestError, invalid
from pd_master.launcher import Launcher
from pd_master.service import Service

_Count = Annotated[int | None, Field(ge=0, le=MAX_NODES)]


class ScaleRequest(Schema):
    prefill: _Count = None
    decode: _Count = None
    unified: _Count = None


def scale_routes(service: Service, token: ClusterToken, launcher: Launcher | None) -> APIRouter:
    routes, guard = APIRouter(), Guard(token)

    async def act(body: bytes) -> bytes:
        wish = parse_body(body, ScaleRequest, 0)
        counts = {role: count for role in get_args(RoleName) if (count := getattr(wish, role)) is not None}
        if not counts:
            raise invalid(None, "The body must give a count for prefill, decode or unified.")
        if launcher is None:
            message = "Only a master of `baton serve` can scale; start and drain this one's nodes yourself."
            raise RequestError(409, "no_launcher", message)
        service.door.require_open()
        return encode(await launcher.resize(counts)).encode()

    @routes.post(SCALE_PATH, include_in_schema=False)
    async def scale(request: Request) -> Response:
        return await guard(request, act)

    return routes
