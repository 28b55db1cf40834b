"""The master's end of a node's websocket."""

import asyncio
import logging
from contextlib import suppress
from typing import NoReturn

from fastapi import WebSocket, WebSocketDisconnect

from common import messages
from common.cluster_token import Challenger, ClusterToken
from common.messages import Greeting, Order, Register
from common.race import race
from common.wire import ProtocolError
from pd_master import web
from pd_master.cluster import Cluster
from pd_master.registry import Member, Refusal

log = logging.getLogger(__name__)

_REGISTER_TIMEOUT_S = 10.0
_CLOSE_REASON_BYTES = 123


async def serve_node(link: WebSocket, cluster: Cluster, token: ClusterToken) -> None:
    if "origin" in link.headers:  # only browsers send it, and any page may dial a local port
        await link.close()
        return
    await link.accept()
    with suppress(WebSocketDisconnect, TimeoutError):
        try:
            async with asyncio.timeout(_REGISTER_TIMEOUT_S):
                registration = await _shake_hands(link, cluster, token)
            with cluster.membership(registration) as (member, orders):
                await _converse(link, cluster, member, orders)
        except (Refusal, ProtocolError) as error:
            log.warning("refused a node: %r", str(error))
            reason = str(error).encode("ascii", "replace")[:_CLOSE_REASON_BYTES].decode()
            await link.close(messages.REFUSED_CLOSE_CODE, reason)


async def _shake_hands(link: WebSocket, cluster: Cluster, token: ClusterToken) -> Register:
    challenger = Challenger(token, messages.REGISTER_PATH.encode())
    await _send(link, challenger.challenge)
    challenger.check(await _receive(link))
    web.trust(link.scope)
    await _send(link, challenger.proof())
    await _send(link, messages.GREETING.encode(Greeting(cluster.boot_id)))
    return messages.REGISTER.decode(await _receive(link))


async def _converse(link: WebSocket, cluster: Cluster, member: Member, orders: asyncio.Queue[Order | None]) -> None:
    async def pass_on_orders() -> None:
        await _send(link, messages.WELCOME.encode(cluster.welcome))
        while (order := await orders.get()) is not None:
            await _send(link, messages.ORDER.encode(order))
            await asyncio.sleep(0)  # one request can make thousands of orders, and sending need not yield
        if not member.load.draining:
            log.warning("%s was silent for too long, or came back on a new link", member.info.id)

    async def pass_on_reports() -> NoReturn:
        while True:
            cluster.hear(member, messages.REPORT.decode(await _receive(link)))

    try:
        await race(pass_on_orders(), pass_on_reports())
    except ProtocolError as error:
        log.warning("dropped %s: %r", member.info.id, str(error))


async def _send(link: WebSocket, data: bytes) -> None:
    try:
        await link.send_bytes(data)
    except RuntimeError as error:  # uvloop's word for a socket that has closed before uvicorn has heard of it
        raise WebSocketDisconnect from error


async def _receive(link: WebSocket) -> object:
    frame = await link.receive()
    if frame["type"] == "websocket.disconnect":
        raise WebSocketDisconnect(frame["code"])
    return frame.get("bytes")
