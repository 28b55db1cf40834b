"""Blocking sockets between two processes that have proved the cluster token, read in exact amounts.

The dialler's first byte is the connection's kind, a capital letter. It is in lower case if TLS is to follow the proof,
which covers that byte, so nobody on the path can turn the encryption off. The dialler repeats the challenge inside
TLS, so nobody can join the session to another connection's proof either.
"""

import select
import socket
import struct
import threading
import time
from collections.abc import Callable, Container
from contextlib import ExitStack

from baton_common.net import cluster_token
from baton_common.net.cluster_token import AuthChallenger, AuthResponder, ClusterToken
from baton_common.net.tls import TlsSocket, crosses_hosts
from baton_common.protocol.codec import ProtocolError
from baton_common.protocol.messages import Address

_HANDSHAKE_TIMEOUT_S = 10.0
_MAX_CONNECTIONS = 2048
_SIZE = struct.Struct("<I")
_KEEPALIVE_IDLE_S = 60  # with the default, a host that vanished would hold a thread here for two hours


def serve(listener: socket.socket, answer: Callable[[socket.socket], None]) -> None:
    """Gives each connection a thread, until the listener is shut down."""
    free_threads = threading.Semaphore(_MAX_CONNECTIONS)

    def run(connection: socket.socket) -> None:
        with connection:
            answer(connection)
        free_threads.release()

    while listener.fileno() >= 0:
        try:
            connection, _ = listener.accept()
        except OSError:  # such as a temporary lack of file descriptors
            time.sleep(0.1)
            continue
        if free_threads.acquire(blocking=False):
            threading.Thread(target=run, args=(connection,), daemon=True).start()
        else:
            connection.close()


def dial(address: Address, kind: bytes, token: ClusterToken, timeout_s: float, *, plain: bool = False) -> socket.socket:
    """With a token, a connection to another host is encrypted unless it is to be `plain`."""
    connection = socket.create_connection(address, timeout_s)
    try:
        _tune(connection)
        encrypts = token and not plain and crosses_hosts(connection.getsockname(), connection.getpeername())
        connection.sendall(kind := kind.lower() if encrypts else kind)
        challenge = bytes(receive(connection, cluster_token.CHALLENGE_BYTES))
        responder = AuthResponder(token, _purpose(kind, address), challenge)
        connection.sendall(responder.answer)
        responder.check(bytes(receive(connection, cluster_token.PROOF_BYTES)))
        if encrypts:
            connection = TlsSocket(connection, token, server_side=False)
            connection.sendall(challenge)
    except BaseException:
        connection.close()
        raise
    return connection


def accept_handshake(
    connection: socket.socket, address: Address, kinds: Container[bytes], token: ClusterToken
) -> tuple[bytes, socket.socket]:
    """The other end of `dial`, on the node that advertises `address`. Returns the kind, and a socket to close."""
    _tune(connection)
    connection.settimeout(_HANDSHAKE_TIMEOUT_S)
    if (kind := bytes(receive(connection, 1))).upper() not in kinds:
        raise ProtocolError("the peer is not a Baton node")
    challenger = AuthChallenger(token, _purpose(kind, address))
    connection.sendall(challenger.challenge)
    challenger.check(bytes(receive(connection, cluster_token.ANSWER_BYTES)))
    connection.sendall(challenger.proof())
    if kind.isupper():
        accepted = socket.socket(fileno=connection.detach())
    else:
        with ExitStack() as undo:
            accepted = undo.enter_context(TlsSocket(connection, token, server_side=True))
            if receive(accepted, cluster_token.CHALLENGE_BYTES) != challenger.challenge:
                raise ProtocolError("the TLS session belongs to another connection")
            undo.pop_all()
    accepted.settimeout(None)  # a sender is rightly silent while it computes, and the master watches it
    return kind.upper(), accepted


def _purpose(kind: bytes, address: Address) -> bytes:
    """The address is signed too, so that whoever takes a dead node's port cannot relay its callers to a live one."""
    return b"kv " + kind + str(address).encode()


def _tune(connection: socket.socket) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_KEEPIDLE"):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_IDLE_S)


def send(connection: socket.socket, data: memoryview) -> None:
    """Like `sendall`, except that the socket's timeout bounds each stall, and not the whole transfer."""
    while data:
        data = data[connection.send(data) :]


def has_buffered(connection: socket.socket) -> bool:
    """Whether data has been taken from the system and not yet read, so that polling the socket would not show it."""
    return isinstance(connection, TlsSocket) and connection.session.has_unread


def is_readable(connection: socket.socket) -> bool:
    (poll := select.poll()).register(connection, select.POLLIN)
    return has_buffered(connection) or bool(poll.poll(0))


def receive(connection: socket.socket, size_bytes: int) -> bytearray:
    receive_into(connection, memoryview(data := bytearray(size_bytes)))
    return data


def receive_into(connection: socket.socket, rest: memoryview) -> None:
    while rest:
        count = connection.recv_into(rest)
        if count == 0:
            raise EOFError("the peer closed the connection")
        rest = rest[count:]


def send_frame(connection: socket.socket, data: bytes) -> None:
    send(connection, memoryview(_SIZE.pack(len(data)) + data))


def receive_frame(connection: socket.socket, limit_bytes: int) -> bytes:
    (size_bytes,) = _SIZE.unpack(receive(connection, _SIZE.size))
    if size_bytes > limit_bytes:
        raise ProtocolError(f"a frame of {size_bytes} bytes is out of bounds")
    return bytes(receive(connection, size_bytes))
