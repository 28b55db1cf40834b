"""Opens a websocket to a master."""

from websockets.asyncio.client import ClientConnection, connect

from common.endpoint import Endpoint
from common.messages import MAX_MESSAGE_BYTES, REGISTER_PATH

_CLOSE_TIMEOUT_S = 1.0


class _Connect(connect):
    def process_redirect(self, exc: Exception) -> Exception:
        """A master never redirects, and whatever else answers at its port is not obeyed."""
        return exc


class _Connection(ClientConnection):
    def eof_received(self) -> None:
        """Drops what is still unsent. asyncio would send it first, and then fail in the abort that always follows."""
        super().eof_received()
        if self.transport.can_write_eof():  # TLS does not have the fault, and is in the midst of its own shutdown
            self.transport.abort()


def dial(master: Endpoint) -> connect:
    return _Connect(
        master.url_of(REGISTER_PATH).replace("http", "ws", 1),
        ssl=master.tls(),
        max_size=MAX_MESSAGE_BYTES,
        compression=None,
        proxy=None,
        ping_interval=None,
        close_timeout=_CLOSE_TIMEOUT_S,
        create_connection=_Connection,
    )
