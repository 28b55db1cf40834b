"""The routes that show the cluster's state or change it."""

from collections.abc import Awaitable, Callable
from dataclasses import asdict
from time import monotonic
from typing import Annotated, get_args

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic import Field

from baton_common.net.cluster_token import ClusterToken
from baton_common.protocol import messages
from baton_common.protocol.messages import DRAIN_PATH, ROLE_PATH, SCALE_PATH, UPDATE_PATH, Address, NodeInfo, RoleName
from baton_common.protocol.scaling import MAX_NODES, NewWeights
from pd_master.api.bodies import JsonBody, parse_body
from pd_master.api.cluster_auth import ClusterTokenAuth
from pd_master.api.handler import Serving
from pd_master.api.middleware import tenant_of
from pd_master.api.responses import Json, encode_json, json_response
from pd_master.cluster.launcher_link import LauncherLink
from pd_master.cluster.registry import NodeRecord
from pd_master.errors import RequestError, invalid, unavailable
from pd_master.serving.capabilities import require_nodes
from pd_master.serving.models import ServedModel

_Count = Annotated[int | None, Field(ge=0, le=MAX_NODES)]


class DrainRequest(JsonBody):
    node: str | None = None
    model: str | None = None


class RoleRequest(JsonBody):
    node: str
    role: RoleName


class ScaleRequest(JsonBody):
    prefill: _Count = None
    decode: _Count = None
    unified: _Count = None


class UpdateRequest(JsonBody):
    model: str = Field(min_length=1, max_length=4096)
    revision: str | None = Field(default=None, max_length=256)


def status_routes(serving: Serving, expected_nodes: int) -> APIRouter:
    """`/health` and `/readiness` fail until `expected_nodes` nodes have joined, and whenever no model can be served."""
    routes, models, monitor = APIRouter(), serving.models, serving.monitor

    def require_readiness() -> None:
        nonlocal expected_nodes
        serving.in_flight.require_open()
        if sum(model.cluster.registry.peak_nodes for model in models) < expected_nodes:
            raise unavailable(f"Only {len(models.nodes())} of {expected_nodes} nodes have joined.")
        expected_nodes = 0  # a model may be drained from now on
        if all(model.cluster.registry.missing_roles for model in models):
            require_nodes(models.named(None).cluster.registry)

    @routes.get("/health")
    @routes.head("/health", include_in_schema=False)
    async def health() -> Response:
        require_readiness()
        return json_response({"status": "ready"})

    @routes.get("/readiness")
    @routes.api_route("/readiness", methods=["HEAD", "POST"], include_in_schema=False)
    async def readiness() -> Response:
        require_readiness()
        return json_response({"status": "ok"})

    @routes.get("/liveness")
    @routes.api_route("/liveness", methods=["HEAD", "POST"], include_in_schema=False)
    async def liveness() -> Response:
        return json_response({"status": "alive"})

    @routes.get("/cluster", name="cluster")
    async def describe_cluster() -> Response:
        first = _describe_model(models.named(None))
        nodes = [_describe_node(node) | {"model": model.name} for model, node in models.nodes()]
        return json_response({**first, "nodes": nodes, "models": list(map(_describe_model, models))})

    @routes.get("/model")
    async def model() -> Response:
        first = models.named(None)
        nodes = [_describe_ranks(node.info) for node in first.cluster.registry]
        return json_response({"model": first.name, "nodes": nodes})

    @routes.get("/cluster/activity")
    async def activity(request: Request) -> Response:
        now, tenant = monotonic(), tenant_of(request)
        requests = monitor.recent.describe(now, None if tenant.policy.admin else tenant.name)
        return json_response({"limits": asdict(monitor.limits), **monitor.history.describe(now), "requests": requests})

    @routes.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(monitor.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return routes


def control_routes(serving: Serving, launcher: LauncherLink | None, token: ClusterToken, drain_s: float) -> APIRouter:
    """These routes change the cluster, so each asks for the cluster token."""
    routes, auth, models = APIRouter(include_in_schema=False), ClusterTokenAuth(token), serving.models

    async def drain(body: bytes) -> bytes:
        request = parse_body(body, DrainRequest, 0)
        if (request.node is None) == (request.model is None):
            raise invalid("node", "give either this or model")
        if request.node is not None:
            model, node = models.node(request.node)
            await model.cluster.drain(node)
        else:
            await drain_model(models.named(request.model))
        return encode_json({"drained": request.node or request.model}).encode()

    async def drain_model(model: ServedModel) -> None:
        async def retire() -> None:
            if launcher is not None:
                await launcher.retire_model(model.name if model.source else None)

        await models.drain(model, drain_s, retire)

    async def switch_role(body: bytes) -> bytes:
        request = parse_body(body, RoleRequest, 0)
        model, node = models.node(request.node)
        await model.cluster.switch_role(node, request.role)
        return encode_json({"node": request.node, "role": request.role}).encode()

    async def scale(body: bytes) -> bytes:
        request = parse_body(body, ScaleRequest, 0)
        counts = {role: count for role in get_args(RoleName) if (count := getattr(request, role)) is not None}
        if not counts:
            raise invalid(None, "The body must give a count for prefill, decode or unified.")
        return encode_json(await require_launcher("scale").resize(counts)).encode()

    async def update(body: bytes) -> bytes:
        request = parse_body(body, UpdateRequest, 0)
        await require_launcher("update its weights").resize({}, NewWeights(request.model, request.revision))
        return encode_json({"updated": request.model}).encode()

    def require_launcher(action: str) -> LauncherLink:
        if launcher is None:
            message = f"Only a master of `baton serve` can {action}; start and drain this one's nodes yourself."
            raise RequestError(409, "no_launcher", message)
        serving.in_flight.require_open()
        return launcher

    def add(path: str, handler: Callable[[bytes], Awaitable[bytes]]) -> None:
        @routes.post(path)
        async def control(request: Request) -> Response:
            return await auth(request, handler)

    add(DRAIN_PATH, drain)
    add(ROLE_PATH, switch_role)
    add(SCALE_PATH, scale)
    add(UPDATE_PATH, update)
    return routes


def _describe_model(model: ServedModel) -> Json:
    cluster = model.cluster
    demand = {"queued": cluster.queued, "wanted": cluster.wanted_nodes()}
    return {"model": model.name, "backend": cluster.registry.backend, **demand}


def _describe_ranks(info: NodeInfo) -> Json:
    located = [(stage, *each) for stage, ranks in enumerate(info.pipeline) for each in enumerate(ranks)]
    ranks = [
        {"rank": number, "stage": stage, "tp_rank": tp_rank, **asdict(rank), "kv_address": _kv_address(rank.kv_address)}
        for number, (stage, tp_rank, rank) in enumerate(located)
    ]
    tp, pp = max(map(len, info.pipeline), default=0), len(info.pipeline)
    return {"id": info.id, "role": info.role, "tp": tp, "pp": pp, "ranks": ranks}


def _kv_address(address: Address) -> str | None:
    return None if address == messages.NO_ADDRESS else str(address)


def _describe_node(node: NodeRecord) -> Json:
    info, load = node.info, node.load
    return {
        "id": info.id,
        "role": info.role,
        "pid": info.pid,
        "host": info.host,
        "draining": load.draining,
        "running": load.running,
        "waiting": load.waiting,
        "transfers": load.transfers,
        "pages": asdict(load.pages),
        "window_pages": load.window_pages and asdict(load.window_pages),
        "page_size": info.page_size,
        "max_tokens": info.max_tokens,
        "max_num_seqs": info.max_sequences,
        "chunk_tokens": info.chunk_tokens,
        "speed": {**load.costs._asdict(), "spread": load.spread},
        "tokens_computed": load.tokens_computed,
        "tokens_drafted": load.tokens_drafted,
        "drafting_s": load.drafting_s,
        "core_group": info.core_group,
        "numerics": info.numerics,
        "weights_version": info.weights_version,
        "kv_address": _kv_address(info.kv_address),
        "kv_reachable": node.kv_reachable,
        "kv_unreachable_from": sorted(sender.id for sender in node.unreachable_from),
        "backend": info.fingerprint.backend,
        "implementation": info.implementation if info.fingerprint.backend == "baton" else None,
        "backend_version": info.backend_version,
        "abilities": sorted(info.capabilities),
        "peak_memory_bytes": load.peak_memory.host_bytes,
        "peak_gpu_memory_bytes": load.peak_memory.gpu_bytes,
    }
