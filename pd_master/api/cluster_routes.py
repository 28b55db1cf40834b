"""The routes for operators, and the one for nodes."""

from dataclasses import asdict

from fastapi import APIRouter, Response, WebSocket
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from common.messages import REGISTER_PATH
from pd_master.api.encoding import Json, json_response
from pd_master.errors import unavailable
from pd_master.node_link import serve_node
from pd_master.registry import Member
from pd_master.service import Service


def cluster_routes(service: Service, expected_nodes: int) -> APIRouter:
    """`/health` waits until `expected_nodes` have been there together once."""
    routes = APIRouter()
    registry = service.cluster.registry

    def require_readiness() -> None:
        service.require_nodes()
        if registry.most_members < expected_nodes:
            raise unavailable(f"Only {len(registry)} of {expected_nodes} nodes have joined.")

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
        return json_response({"nodes": [_describe(member) for member in registry], "queued": service.cluster.queued})

    @routes.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @routes.websocket(REGISTER_PATH)
    async def register(link: WebSocket) -> None:
        await serve_node(link, service.cluster)

    return routes


def _describe(member: Member) -> Json:
    info, load = member.info, member.load
    return {
        "id": info.id,
        "role": info.role,
        "pid": info.pid,
        "host": info.host,
        "running": load.running,
        "waiting": load.waiting,
        "transfers": load.transfers,
        "pages": asdict(load.pages),
        "page_size": info.page_size,
        "max_tokens": info.max_tokens,
        "numerics": info.numerics,
        "kv_address": str(info.kv_address) if info.kv_address else None,
    }
