"""The routes for operators, and the one for nodes."""

from dataclasses import asdict
from time import monotonic

from fastapi import APIRouter, Request, Response, WebSocket
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from common.cluster_token import ClusterToken
from common.messages import DRAIN_PATH, NOWHERE, REGISTER_PATH, ROLE_PATH, Address, NodeInfo, RoleName
from pd_master.api.bodies import Schema, parse_body
from pd_master.api.encoding import Json, encode, json_response
from pd_master.api.guard import Guard
from pd_master.errors import unavailable
from pd_master.node_link import serve_node
from pd_master.registry import Member
from pd_master.service import Service


class DrainRequest(Schema):
    node: str


class RoleRequest(Schema):
    node: str
    role: RoleName


def cluster_routes(service: Service, token: ClusterToken, expected_nodes: int) -> APIRouter:
    """`/health` waits until `expected_nodes` have been there together once."""
    routes = APIRouter()
    registry, monitor, guard = service.cluster.registry, service.monitor, Guard(token)

    def require_readiness() -> None:
        service.door.require_open()
        if registry.most_members < expected_nodes:
            raise unavailable(f"Only {len(registry)} of {expected_nodes} nodes have joined.")
        service.require_nodes()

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

    @routes.get("/cluster")
    async def cluster() -> Response:
        nodes = [_describe(member) for member in registry]
        demand = {"queued": service.cluster.queued, "wanted": service.cluster.wanted_nodes()}
        return json_response({"model": service.model_name, "backend": registry.backend, "nodes": nodes, **demand})

    @routes.get("/model")
    async def model() -> Response:
        return json_response({"model": service.model_name, "nodes": [_layout(member.info) for member in registry]})

    @routes.get("/cluster/activity")
    async def activity() -> Response:
        now = monotonic()
        requests = monitor.recent.describe(now)
        return json_response({"limits": asdict(monitor.limits), **monitor.history.describe(now), "requests": requests})

    @routes.post(DRAIN_PATH, include_in_schema=False)
    async def drain(request: Request) -> Response:
        async def act(body: bytes) -> bytes:
            node_id = parse_body(body, DrainRequest, 0).node
            await service.cluster.drain(node_id)
            return encode({"drained": node_id}).encode()

        return await guard(request, act)

    @routes.post(ROLE_PATH, include_in_schema=False)
    async def role(request: Request) -> Response:
        async def act(body: bytes) -> bytes:
            wish = parse_body(body, RoleRequest, 0)
            await service.cluster.switch(wish.node, wish.role)
            return encode({"node": wish.node, "role": wish.role}).encode()

        return await guard(request, act)

    @routes.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(monitor.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @routes.websocket(REGISTER_PATH)
    async def register(link: WebSocket) -> None:
        await serve_node(link, service.cluster, token)

    return routes


def _layout(info: NodeInfo) -> Json:
    places = [(stage, *each) for stage, ranks in enumerate(info.pipeline) for each in enumerate(ranks)]
    ranks = [
        {"rank": number, "stage": stage, "tp_rank": tp_rank, **asdict(rank), "kv_address": _kv_address(rank.kv_address)}
        for number, (stage, tp_rank, rank) in enumerate(places)
    ]
    tp, pp = max(map(len, info.pipeline), default=0), len(info.pipeline)
    return {"id": info.id, "role": info.role, "tp": tp, "pp": pp, "ranks": ranks}


def _kv_address(address: Address) -> str | None:
    return None if address == NOWHERE else str(address)


def _describe(member: Member) -> Json:
    info, load = member.info, member.load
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
        "page_size": info.page_size,
        "max_tokens": info.max_tokens,
        "max_num_seqs": info.max_sequences,
        "chunk_tokens": info.chunk_tokens,
        "speed": load.speed._asdict(),
        "tokens_computed": load.tokens_computed,
        "numerics": info.numerics,
        "kv_address": _kv_address(info.kv_address),
        "kv_reachable": member.kv_reachable,
        "kv_unreachable_from": sorted(sender.info.id for sender in member.unreachable_from),
        "backend": info.fingerprint.backend,
        "backend_version": info.backend_version,
        "abilities": sorted(info.abilities),
        "peak_memory_bytes": load.peak_memory.host_bytes,
        "peak_gpu_memory_bytes": load.peak_memory.gpu_bytes,
    }
