"""Connections to 127.0.0.2 come from 127.0.0.1, and so pass for ones between two hosts."""

import random
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from baton_common.net import sockets
from baton_common.net.cluster_token import ClusterToken, WrongClusterToken
from baton_common.net.tls import TlsSession, TlsSocket
from baton_common.protocol.codec import ProtocolError
from baton_common.protocol.messages import Address

TOKEN, KIND = ClusterToken("secret"), b"D"


@contextmanager
def listening(host):
    with socket.create_server((host, 0)) as listener, ThreadPoolExecutor() as threads:
        address = Address(*listener.getsockname())

        def accept():
            with listener.accept()[0] as connection:
                return sockets.accept_handshake(connection, address, [KIND], TOKEN)[1]

        yield SimpleNamespace(address=address, accepted=threads.submit(accept), threads=threads)


def shake_hands(client, server):
    for _ in range(2):
        server.feed(client.shake_hands())
        client.feed(server.shake_hands())


@pytest.mark.parametrize(
    ("host", "plain", "encrypted"),
    [("127.0.0.1", False, False), ("127.0.0.2", False, True), ("127.0.0.2", True, False)],
)
def test_only_a_connection_to_another_host_is_encrypted_and_each_end_sends_while_it_receives(host, plain, encrypted):
    data = random.Random(0).randbytes(5_000_001)
    with listening(host) as server, sockets.dial(server.address, KIND, TOKEN, 60, plain=plain) as near:
        with server.accepted.result() as far:
            assert [isinstance(end, TlsSocket) for end in (near, far)] == [encrypted] * 2
            for end in (near, far):
                server.threads.submit(sockets.send_frame, end, data)
            assert all(server.threads.map(lambda end: sockets.receive_frame(end, len(data)) == data, (near, far)))
            far.sendall(b"ab")
            assert (near.recv(1), sockets.is_readable(near), near.recv(5)) == (b"a", True, b"b")
            assert not sockets.is_readable(near)
        assert near.recv(1) == b""


def test_the_wish_for_encryption_cannot_be_struck_out_on_the_way(monkeypatch):
    sendall = socket.socket.sendall
    monkeypatch.setattr(socket.socket, "sendall", lambda self, data: sendall(self, KIND if len(data) == 1 else data))
    with listening("127.0.0.2") as server:
        with pytest.raises(EOFError):
            sockets.dial(server.address, KIND, TOKEN, 60)
        assert isinstance(server.accepted.exception(), WrongClusterToken)


def test_a_session_opens_only_between_holders_of_the_token():
    with pytest.raises(ProtocolError):
        shake_hands(TlsSession(TOKEN, server_side=False), TlsSession(ClusterToken("guess"), server_side=True))


@pytest.mark.parametrize("alter", [lambda sent: sent[:-1] + bytes([sent[-1] ^ 1]), lambda sent: sent * 2])
def test_a_record_that_is_altered_or_repeated_is_refused(alter):
    shake_hands(client := TlsSession(TOKEN, server_side=False), server := TlsSession(TOKEN, server_side=True))
    server.feed(alter(client.encrypt(b"some tokens")))
    with pytest.raises(ProtocolError, match="altered"):
        server.decrypt_into(memoryview(bytearray(100)))
