"""The client of the config server. Each second a master announces its URL there, and a node fetches the list."""

import asyncio
import logging
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any, NoReturn

from baton_common.errors import SetupError, first_line
from baton_common.net.cluster_token import ClusterToken, WrongClusterToken
from baton_common.net.endpoint import CALL_ERRORS, HttpEndpoint
from baton_common.protocol.codec import MessageCodec

logger = logging.getLogger(__name__)

ANNOUNCE_PATH, LIST_PATH = "/masters/announce", "/masters/list"
INTERVAL_S = 1.0
_TIMEOUT_S = 5.0


@dataclass(frozen=True, slots=True)
class MasterList:
    masters: tuple[str, ...]  # their URLs


MASTER_LIST = MessageCodec[MasterList](MasterList)


class ConfigServerClient:
    def __init__(self, endpoint: HttpEndpoint, token: ClusterToken) -> None:
        self.endpoint = endpoint
        self._token = token

    async def announce(self, master: HttpEndpoint) -> NoReturn:
        answers = self._poll(ANNOUNCE_PATH, {"url": str(master)})
        while True:
            await anext(answers)

    def listings(self) -> AsyncIterator[MasterList]:
        return self._poll(LIST_PATH, {})

    async def _poll(self, path: str, content: Any) -> AsyncIterator[MasterList]:
        """Retries after any failure, except for a wrong token on the very first call, which means a wrong flag."""
        answered, last_error = False, None
        while True:
            try:
                data = await asyncio.to_thread(self.endpoint.call, path, content, self._token, _TIMEOUT_S)
                listing = MASTER_LIST.decode(data)
            except CALL_ERRORS as error:
                if isinstance(error, WrongClusterToken) and not answered and last_error is None:
                    raise SetupError(f"The config server refused this process: {error}.") from error
                if last_error != (last_error := first_line(error)):
                    logger.warning("waiting for the config server at %s (%s)", self.endpoint, last_error)
            else:
                answered, last_error = True, None
                yield listing
            await asyncio.sleep(INTERVAL_S)
