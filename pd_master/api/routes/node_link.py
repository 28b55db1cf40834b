"""The master's end of a node's websocket."""

import asyncio
import logging
import secrets
from contextlib import suppress
from functools import partial
from typing import NoReturn

from fastapi import APIRouter, WebSocket, WebSocketDisconnect

from baton_common.net.cluster_token import ANSWER_BYTES, CHALLENGE_BYTES, AuthChallenger, ClusterToken
from baton_common.net.race import race
from baton_common.net.tls import MessageLink
from baton_common.protocol import messages
from baton_common.protocol.codec import ProtocolError
from baton_common.protocol.messages import Command, MasterHello, Registration, RegistrationAck
from pd_master.api import server
from pd_master.cluster.registry import NodeRecord, RegistrationRefused
from pd_master.serving.async_dispatcher import AsyncDispatcher
from pd_master.serving.held_streams import StreamFinder
from pd_master.serving.models import ServedModels

logger = logging.getLogger(__name__)

_REGISTER_TIMEOUT_S = 10.0
_CLOSE_REASON_BYTES = 123
_SHORTEST_MASTER_TIMEOUT_S = 5.0  # a node that gave up on a busy master too soon would lose all its streams


def registration_ack(node_timeout_s: float) -> RegistrationAck:
    return RegistrationAck(min(1.0, node_timeout_s / 5), max(node_timeout_s, _SHORTEST_MASTER_TIMEOUT_S))


def node_routes(
    models: ServedModels, finder: StreamFinder, token: ClusterToken, hello: MasterHello, ack: RegistrationAck
) -> APIRouter:
    routes = APIRouter()

    @routes.websocket(messages.REGISTER_PATH)
    async def register(socket: WebSocket) -> None:
        if "origin" in socket.headers:  # only browsers send it, and any page may dial a local port
            await socket.close()
            return
        await socket.accept()
        link = MessageLink(partial(_send, socket), partial(_receive, socket))
        with suppress(WebSocketDisconnect, TimeoutError):
            try:
                async with asyncio.timeout(_REGISTER_TIMEOUT_S):
                    registration = await _handshake(socket, link, hello, token)
                    model = await models.model_for(registration.node.added_model)
                with model.cluster.registered(registration) as (node, commands):
                    models.add(model)
                    await _exchange_messages(link, ack, model.cluster, finder, node, commands)
            except (RegistrationRefused, ProtocolError) as error:
                logger.warning("refused a node: %r", str(error))
                reason = str(error).encode("ascii", "replace")[:_CLOSE_REASON_BYTES].decode()
                await socket.close(messages.REFUSED_CLOSE_CODE, reason)

    return routes


async def _handshake(socket: WebSocket, link: MessageLink, hello: MasterHello, token: ClusterToken) -> Registration:
    await link.send(challenge := secrets.token_bytes(CHALLENGE_BYTES))
    answer, wish = await link.receive(), b""
    if isinstance(answer, bytes) and answer[ANSWER_BYTES:] == messages.WITH_TLS:
        answer, wish = answer[:ANSWER_BYTES], messages.WITH_TLS
    challenger = AuthChallenger(token, messages.REGISTER_PATH.encode() + wish, challenge)
    challenger.check(answer)
    server.trust(socket.scope)
    await link.send(challenger.proof())
    if wish:
        await link.encrypt(token, server_side=True)
    await link.send(messages.MASTER_HELLO.encode(hello))
    return messages.REGISTRATION.decode(await link.receive())


async def _exchange_messages(
    link: MessageLink,
    ack: RegistrationAck,
    dispatcher: AsyncDispatcher,
    finder: StreamFinder,
    node: NodeRecord,
    commands: asyncio.Queue[Command | None],
) -> None:
    async def send_commands() -> None:
        await link.send(messages.REGISTRATION_ACK.encode(ack))
        while (command := await commands.get()) is not None:
            await link.send(messages.COMMAND.encode(command))
            await asyncio.sleep(0)  # one request can queue thousands of commands, and a send need not yield
        if not node.load.draining:
            logger.warning("dropped %s: it was silent for longer than --node-timeout, or it reconnected", node.id)

    async def receive_reports() -> NoReturn:
        while True:
            if isinstance(report := messages.REPORT.decode(await link.receive()), messages.HeldStream):
                finder.on_answer(report)
            else:
                dispatcher.on_report(node, report)

    try:
        await race(send_commands(), receive_reports())
    except ProtocolError as error:
        logger.warning("dropped %s: %r", node.id, str(error))


async def _send(socket: WebSocket, data: bytes) -> None:
    try:
        await socket.send_bytes(data)
    except RuntimeError as error:  # uvloop raises this if the socket closed before uvicorn noticed
        raise WebSocketDisconnect from error


async def _receive(socket: WebSocket) -> object:
    frame = await socket.receive()
    if frame["type"] == "websocket.disconnect":
        raise WebSocketDisconnect(frame["code"])
    return frame.get("bytes")
