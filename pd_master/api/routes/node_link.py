"""The master's end of a node's websocket."""

import asyncio
import logging
from contextlib import suppress
from typing import NoReturn

from fastapi import APIRouter, WebSocket, WebSocketDisconnect

from baton_common.net.cluster_token import AuthChallenger, ClusterToken
from baton_common.net.race import race
from baton_common.protocol import messages
from baton_common.protocol.codec import ProtocolError
from baton_common.protocol.messages import Command, MasterHello, Registration, RegistrationAck
from pd_master.api import server
from pd_master.cluster.registry import NodeRecord, RegistrationRefused
from pd_master.serving.async_dispatcher import AsyncDispatcher
from pd_master.serving.models import ServedModels

logger = logging.getLogger(__name__)

_REGISTER_TIMEOUT_S = 10.0
_CLOSE_REASON_BYTES = 123
_SHORTEST_MASTER_TIMEOUT_S = 5.0  # a node that gave up on a busy master too soon would lose all its streams


def registration_ack(node_timeout_s: float) -> RegistrationAck:
    return RegistrationAck(min(1.0, node_timeout_s / 5), max(node_timeout_s, _SHORTEST_MASTER_TIMEOUT_S))


def node_routes(models: ServedModels, token: ClusterToken, hello: MasterHello, ack: RegistrationAck) -> APIRouter:
    routes = APIRouter()

    @routes.websocket(messages.REGISTER_PATH)
    async def register(link: WebSocket) -> None:
        if "origin" in link.headers:  # only browsers send it, and any page may dial a local port
            await link.close()
            return
        await link.accept()
        with suppress(WebSocketDisconnect, TimeoutError):
            try:
                async with asyncio.timeout(_REGISTER_TIMEOUT_S):
                    registration = await _handshake(link, hello, token)
                    model = await models.model_for(registration.node.added_model)
                with model.cluster.registered(registration) as (node, commands):
                    models.add(model)
                    await _exchange_messages(link, ack, model.cluster, node, commands)
            except (RegistrationRefused, ProtocolError) as error:
                logger.warning("refused a node: %r", str(error))
                reason = str(error).encode("ascii", "replace")[:_CLOSE_REASON_BYTES].decode()
                await link.close(messages.REFUSED_CLOSE_CODE, reason)

    return routes


async def _handshake(link: WebSocket, hello: MasterHello, token: ClusterToken) -> Registration:
    challenger = AuthChallenger(token, messages.REGISTER_PATH.encode())
    await _send(link, challenger.challenge)
    challenger.check(await _receive(link))
    server.trust(link.scope)
    await _send(link, challenger.proof())
    await _send(link, messages.MASTER_HELLO.encode(hello))
    return messages.REGISTRATION.decode(await _receive(link))


async def _exchange_messages(
    link: WebSocket,
    ack: RegistrationAck,
    dispatcher: AsyncDispatcher,
    node: NodeRecord,
    commands: asyncio.Queue[Command | None],
) -> None:
    async def send_commands() -> None:
        await _send(link, messages.REGISTRATION_ACK.encode(ack))
        while (command := await commands.get()) is not None:
            await _send(link, messages.COMMAND.encode(command))
            await asyncio.sleep(0)  # one request can queue thousands of commands, and a send need not yield
        if not node.load.draining:
            logger.warning("dropped %s: it was silent for longer than --node-timeout, or it reconnected", node.id)

    async def receive_reports() -> NoReturn:
        while True:
            dispatcher.on_report(node, messages.REPORT.decode(await _receive(link)))

    try:
        await race(send_commands(), receive_reports())
    except ProtocolError as error:
        logger.warning("dropped %s: %r", node.id, str(error))


async def _send(link: WebSocket, data: bytes) -> None:
    try:
        await link.send_bytes(data)
    except RuntimeError as error:  # uvloop raises this if the socket closed before uvicorn noticed
        raise WebSocketDisconnect from error


async def _receive(link: WebSocket) -> object:
    frame = await link.receive()
    if frame["type"] == "websocket.disconnect":
        raise WebSocketDisconnect(frame["code"])
    return frame.get("bytes")
