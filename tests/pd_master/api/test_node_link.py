from types import SimpleNamespace
from unittest.mock import AsyncMock

from baton_common.net.cluster_token import ClusterToken
from pd_master.api.routes.node_link import node_routes


async def test_a_socket_that_closes_just_before_a_send_is_a_node_that_has_left():
    closed = RuntimeError("unable to perform operation on <TCPTransport closed=True>; the handler is closed")
    link = SimpleNamespace(headers={}, accept=AsyncMock(), send_bytes=AsyncMock(side_effect=closed))
    (route,) = node_routes(None, None, ClusterToken("secret"), None, None).routes
    await route.endpoint(link)
    link.send_bytes.assert_awaited_once()
