"""The master's end of a node's websocket."""

import asyncio
import logging
from contextlib import suppress
from typing import NoReturn

from fastapi import WebSocket, WebSocketDisconnect

from baton_common.net.cluster_token import AuthChallenger, ClusterToken
from baton_common.net.race import race
from baton_common.protocol import messages
from baton_common.protocol.codec import ProtocolError
from baton_common.protocol.messages import Command, MasterHello, Registration
from pd_master.api import server
from pd_master.cluster.registry import NodeRecord, RegistrationRefused
from pd_master.serving.async_dispatcher import AsyncDispatcher

logger = logging.getLogger(__name__)

_REGISTER_TIMEOUT_S = 10.0
_CLOSE_REASON_BYTES = 123


async def serve_node(link: WebSocket, dispatcher: AsyncDispatcher, token: ClusterToken) -> None:
    if "origin" in link.headers:  # only browsers send it, and any page may dial a local port
        await link.close()
        return
    await link.accept()
    with suppress(WebSocketDisconnect, TimeoutError):
        try:
            async with asyncio.timeout(_REGISTER_TIMEOUT_S):
                registration = await _handshake(link, dispatcher, token)
            with dispatcher.registered(registration) as (node, commands):
                await _exchange_messages(link, dispatcher, node, commands)
        except (RegistrationRefused, ProtocolError) as error:
            logger.warning("refused a node: %r", str(error))
            reason = str(error).encode("ascii", "replace")[:_CLOSE_REASON_BYTES].decode()
            await link.close(messages.REFUSED_CLOSE_CODE, reason)


async def _handshake(link: WebSocket, dispatcher: AsyncDispatcher, token: ClusterToken) -> Registration:
    challenger = AuthChallenger(token, messages.REGISTER_PATH.encode())
    await _send(link, challenger.challenge)
    challenger.check(await _receive(link))
    server.trust(link.scope)
    await _send(link, challenger.proof())
    await _send(link, messages.MASTER_HELLO.encode(MasterHello(dispatcher.boot_id)))
    return messages.REGISTRATION.decode(await _receive(link))


async def _exchange_messages(
    link: WebSocket, dispatcher: AsyncDispatcher, node: NodeRecord, commands: asyncio.Queue[Command | None]
) -> None:
    async def send_commands() -> None:
        await _send(link, messages.REGISTRATION_ACK.encode(dispatcher.registration_ack))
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
