import asyncio
import ssl
from contextlib import suppress
from socket import SHUT_WR

import pytest
import trustme
from websockets.asyncio.server import serve
from websockets.exceptions import ConnectionClosed

from baton_common.net.endpoint import HttpEndpoint
from node_runtime.link.master_link import dial
from tests.support.deployment import eventually


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_a_master_that_hangs_up_before_it_has_read_everything_is_only_a_lost_link(scheme, tmp_path):
    authority, tls, accepted = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), asyncio.Queue()
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(ca_file := tmp_path / "ca.pem")

    async def read_when_told(connection):
        connection.transport.pause_reading()
        accepted.put_nowait(connection.transport)
        with suppress(ConnectionClosed):
            async for _ in connection:
                pass

    async with serve(read_when_told, "127.0.0.1", 0, ssl=tls if scheme == "https" else None) as server:
        master = HttpEndpoint.parse(f"{scheme}://127.0.0.1:{server.sockets[0].getsockname()[1]}", "", ca_file)
        async with dial(master) as socket:
            far_end = await accepted.get()
            while not socket.transport.get_write_buffer_size():
                await socket.send(bytes(1000))
            far_end.get_extra_info("socket").shutdown(SHUT_WR)
            await asyncio.to_thread(eventually, socket.transport.is_closing)
            far_end.resume_reading()
            await socket.wait_closed()
            with pytest.raises(ConnectionClosed):
                await socket.send(b"more")
