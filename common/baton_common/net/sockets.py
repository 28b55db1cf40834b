"""Blocking sockets between two processes that have proved the cluster token, read in exact amounts."""

import socket
import struct
import threading
import time
from collections.abc import Callable, Container

from baton_common.net import cluster_token
from baton_common.net.cluster_token import AuthChallenger, AuthResponder, ClusterToken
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


def dial(address: Address, kind: bytes, token: ClusterToken, timeout_s: float) -> socket.socket:
    connection = socket.create_connection(address, timeout_s)
    try:
        _tune(connection)
        connection.sendall(kind)
        challenge = bytes(receive(connection, cluster_token.CHALLENGE_BYTES))
        responder = AuthResponder(token, _purpose(kind, address), challenge)
        connection.sendall(responder.answer)
        responder.check(bytes(receive(connection, cluster_token.PROOF_BYTES)))
    except BaseException:
        connection.close()
        raise
    return connection


def accept_handshake(
    connection: socket.socket, address: Address, kinds: Container[bytes], token: ClusterToken
) -> bytes:
    """The other end of `dial`, on the node that advertises `address`. Returns the connection's kind."""
    _tune(connection)
    connection.settimeout(_HANDSHAKE_TIMEOUT_S)
    if (kind := bytes(receive(connection, 1))) not in kinds:
        raise ProtocolError("the peer is not a Baton node")
    challenger = AuthChallenger(token, _purpose(kind, address))
    connection.sendall(challenger.challenge)
    challenger.check(bytes(receive(connection, cluster_token.ANSWER_BYTES)))
    connection.sendall(challenger.proof())
    connection.settimeout(None)  # a sender is rightly silent while it computes, and the master watches it
    return kind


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
