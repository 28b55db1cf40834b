"""Keeps the node linked to each master: those that it was given, and those that the config server lists."""

import asyncio
import logging
import threading
import time
from contextlib import suppress
from functools import partial
from typing import NoReturn

from websockets.exceptions import ConnectionClosed, WebSocketException

from baton_common.errors import SetupError
from baton_common.net.cluster_token import ClusterToken
from baton_common.net.discovery import ConfigServerClient
from baton_common.net.endpoint import HttpEndpoint, why_unreachable
from baton_common.protocol.codec import ProtocolError
from baton_common.protocol.messages import REFUSED_CLOSE_CODE, NodeInfo
from node_runtime.link.held_streams import HeldStreams
from node_runtime.link.linked_node import MasterLinkHandler
from node_runtime.link.master_link import MasterLink

logger = logging.getLogger(__name__)

_FIRST_RETRY_S, _LONGEST_RETRY_S, _RETRY_AFTER_REFUSAL_S = 0.05, 1.0, 30.0


class MasterLinks:
    def __init__(
        self,
        given: list[HttpEndpoint],
        config_server: ConfigServerClient | None,
        token: ClusterToken,
        info: NodeInfo,
        node: MasterLinkHandler,
    ) -> None:
        self._given = set(given)
        self._config_server = config_server
        self._token = token
        self._info = info
        self._node = node
        self._listed: set[HttpEndpoint] = set()
        self._dialling: dict[HttpEndpoint, asyncio.Task[None]] = {}
        self._refusing: set[HttpEndpoint] = set()
        self._joined: set[str] = set()  # by boot id, since two URLs can lead to one master
        self._has_served = False
        self._held = HeldStreams(time.monotonic)
        self.serving: set[HttpEndpoint] = set()  # kept up to date even if the step loop is stuck

    def start(self) -> None:
        """Runs the links on a thread of their own. If the masters refuse the node, the step loop raises that."""

        def run() -> None:
            try:
                asyncio.run(self.run())
            except SetupError as error:
                self._node.inbox.post(partial(_raise, error))

        threading.Thread(target=run, name="masters", daemon=True).start()

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                self._dial_new(tasks)
                if self._config_server is not None:
                    await self._discover(self._config_server, tasks)
        except* SetupError as errors:
            raise errors.exceptions[0] from None

    async def _discover(self, config_server: ConfigServerClient, tasks: asyncio.TaskGroup) -> None:
        async for listing in config_server.listings():
            self._listed = set()
            for url in listing.masters:
                with suppress(SetupError):
                    self._listed.add(HttpEndpoint.parse(url, "", config_server.endpoint.ca_file))
            self._dial_new(tasks)

    def _dial_new(self, tasks: asyncio.TaskGroup) -> None:
        for endpoint in (self._given | self._listed) - self._dialling.keys():
            self._dialling[endpoint] = tasks.create_task(self._keep_linked(endpoint))

    async def _keep_linked(self, endpoint: HttpEndpoint) -> None:
        """Reconnects for as long as the master is listed. A link that is up is kept even if it no longer is."""
        retry_s, trouble = _FIRST_RETRY_S, None
        while endpoint in self._given | self._listed and not self._node.draining.is_set():
            try:
                async with MasterLink.open(endpoint, self._token, self._node) as link:
                    if link.master in self._joined:
                        raise ProtocolError("another URL leads to it too")
                    self._joined.add(link.master)
                    try:
                        ack = await link.register(self._info)
                        logger.info("joined the master at %s", endpoint)
                        retry_s, trouble, self._has_served = _FIRST_RETRY_S, None, True
                        self._refusing.discard(endpoint)
                        self.serving.add(endpoint)
                        await link.serve(ack, self._held)
                    finally:
                        self.serving.discard(endpoint)
                        self._joined.remove(link.master)
            except (OSError, WebSocketException, ProtocolError) as error:
                if isinstance(error, ConnectionClosed) and error.rcvd and error.rcvd.code == REFUSED_CLOSE_CODE:
                    self._take_refusal(endpoint, error.rcvd.reason)
                    retry_s = _RETRY_AFTER_REFUSAL_S
                elif type(error) is not trouble and not self._node.draining.is_set():
                    logger.info("waiting for the master at %s (%s)", endpoint, why_unreachable(error))
                trouble = type(error)
            await asyncio.sleep(retry_s)
            retry_s = min(2 * retry_s, _LONGEST_RETRY_S)
        del self._dialling[endpoint]
        self._refusing.discard(endpoint)

    def _take_refusal(self, endpoint: HttpEndpoint, reason: str) -> None:
        """Ends a node that every master refuses from the start. If it has served before, the master is at fault."""
        reason = reason if reason.isprintable() else repr(reason)
        self._refusing.add(endpoint)
        if self._refusing == self._dialling.keys() and not self._has_served:
            raise SetupError(f"The master refused this node: {reason}.")
        logger.error("the master at %s refused this node: %s", endpoint, reason)


def _raise(error: Exception) -> NoReturn:
    raise error
