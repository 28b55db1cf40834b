import socket

import pytest

from baton_common.errors import SetupError
from baton_common.net.listeners import listen
from baton_common.protocol.messages import Address
from baton_common.settings import SecuritySettings


@pytest.fixture
def opened(monkeypatch):
    """The addresses that would have been listened on."""

    def create_server(address, **_):
        addresses.append(address.host)
        return socket.socket()

    addresses = []
    monkeypatch.setattr(socket, "create_server", create_server)
    return addresses


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "0", "192.0.2.1"])
def test_a_port_beyond_loopback_needs_a_token_or_the_operators_word(host, opened):
    with pytest.raises(SetupError, match="--cluster-token, or --insecure"):
        listen(Address(host, 0), "--port", SecuritySettings())
    for security in (SecuritySettings(cluster_token="secret"), SecuritySettings(insecure=True)):
        listen(Address(host, 0), "--port", security).close()
    assert opened == [host, host]


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2", "localhost", "::1"])
def test_loopback_needs_neither(host, opened):
    listen(Address(host, 0), "--port", SecuritySettings()).close()
    assert opened == [host]
