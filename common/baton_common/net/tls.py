"""TLS 1.3 between two processes that have the cluster token, with no certificates to manage.

Every process derives the same Ed25519 key from the token, and from that the same self-signed certificate, which is the
only one that it trusts. Both ends present it, so a session is open only between holders of the token. Its traffic keys
come from a fresh key exchange, so a token that leaks later does not open what was recorded earlier.

TLS begins only after the proof in `cluster_token`, since the certificate would let a stranger test guesses.
It is pyOpenSSL's and not Python's, which reads keys only from files, and often has an OpenSSL whose AES is much slower.
"""

import socket
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from typing import TYPE_CHECKING, Any

from baton_common.net.cluster_token import ClusterToken
from baton_common.protocol.codec import ProtocolError

if TYPE_CHECKING:
    from OpenSSL import SSL

_RECORD_BYTES, _RECORD_OVERHEAD_BYTES = 16 << 10, 22
_BATCH_BYTES = 512 << 10  # what is encrypted or received at once, which stays in the CPU's cache
_ENABLE_PARTIAL_WRITE = 1  # OpenSSL's mode in which a write returns after each record


def crosses_hosts(local: Any, peer: Any) -> bool:
    """Takes a connection's two socket addresses. One within a host has the same IP address at both ends."""
    return not (local and peer and local[0] == peer[0])


@cache
def _context(seed: bytes) -> "SSL.Context":
    from cryptography import x509  # only now, since a cluster on one host needs none of these
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from OpenSSL import SSL, crypto

    key, name = Ed25519PrivateKey.from_private_bytes(seed), x509.Name.from_rfc4514_string("CN=Baton cluster")
    always = datetime(1970, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC)
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, *always).sign(key, None)
    context = SSL.Context(SSL.TLS_METHOD)
    context.set_min_proto_version(SSL.TLS1_3_VERSION)
    context.use_certificate(certificate)
    context.use_privatekey(key)
    trusted = context.get_cert_store()
    assert trusted is not None
    trusted.add_cert(crypto.X509.from_cryptography(certificate))
    context.set_verify(SSL.VERIFY_PEER | SSL.VERIFY_FAIL_IF_NO_PEER_CERT)
    context.set_session_cache_mode(SSL.SESS_CACHE_OFF)
    context.set_options(SSL.OP_NO_TICKET)
    context.clear_mode(_ENABLE_PARTIAL_WRITE)
    return context


class TlsSession:
    """Does no I/O, so it serves a socket and a websocket alike. One thread may encrypt while another decrypts."""

    def __init__(self, token: ClusterToken, *, server_side: bool) -> None:
        from OpenSSL import SSL

        self._tls, self._lock = SSL.Connection(_context(token.sign(b"tls key"))), threading.Lock()
        self._needs_more, self._failure = SSL.WantReadError, SSL.Error
        self.is_open = False
        if server_side:
            self._tls.set_accept_state()
        else:
            self._tls.set_connect_state()

    @property
    def has_unread(self) -> bool:
        with self._lock:
            try:
                return bool(self._tls.recv(1, socket.MSG_PEEK))
            except self._failure as error:  # any other failure is for the next read to report
                return not isinstance(error, self._needs_more)

    def feed(self, received: bytes | memoryview) -> None:
        if received:
            with self._lock:
                self._tls.bio_write(received)

    def shake_hands(self) -> bytes:
        """Returns what to send. Unless the session is open then, feed it the peer's answer and call this again."""
        try:
            with suppress(self._needs_more):
                self._tls.do_handshake()
                self.is_open = True
        except self._failure as error:
            raise ProtocolError("the TLS handshake failed") from error
        with suppress(self._needs_more):
            return self._tls.bio_read(_RECORD_BYTES)
        return b""

    def encrypt(self, data: bytes | memoryview) -> bytes:
        with self._lock:
            try:
                self._tls.sendall(data)
                return self._tls.bio_read(len(data) + (len(data) // _RECORD_BYTES + 1) * _RECORD_OVERHEAD_BYTES)
            except self._failure as error:
                raise ConnectionError("the TLS session has failed") from error

    def decrypt_into(self, buffer: memoryview) -> int:
        """Decrypts as much as has been fed and fits, and returns how many bytes that is."""
        count, size_bytes, read = 0, len(buffer), self._tls.recv_into
        with self._lock:
            try:
                while count < size_bytes:
                    count += read(buffer[count:], _RECORD_BYTES)
            except self._needs_more:
                pass
            except self._failure as error:
                raise ProtocolError("encrypted data was altered on its way") from error
        return count


class TlsSocket(socket.socket):
    """Takes over a blocking socket. Unlike an `ssl.SSLSocket`, it may send on one thread while another receives."""

    def __init__(self, plain: socket.socket, token: ClusterToken, *, server_side: bool) -> None:
        timeout_s = plain.gettimeout()
        super().__init__(fileno=plain.detach())
        self.settimeout(timeout_s)
        self.session = TlsSession(token, server_side=server_side)
        self._received = memoryview(bytearray(_BATCH_BYTES))
        self._send_lock = threading.Lock()
        try:
            super().sendall(self.session.shake_hands())
            while not self.session.is_open:
                if not self._feed():
                    raise EOFError("the peer closed the connection")
                super().sendall(self.session.shake_hands())
        except BaseException:
            self.close()
            raise

    def send(self, data: Any, flags: int = 0, /) -> int:
        batch = memoryview(data)[:_BATCH_BYTES]
        with self._send_lock:
            super().sendall(self.session.encrypt(batch), flags)
        return len(batch)

    def sendall(self, data: Any, flags: int = 0, /) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self.send(rest, flags) :]

    def recv_into(self, buffer: Any, nbytes: int = 0, flags: int = 0) -> int:
        view = memoryview(buffer)[: nbytes or None]
        while not (count := self.session.decrypt_into(view)) and self._feed():
            pass
        return count

    def recv(self, size_bytes: int, flags: int = 0, /) -> bytes:
        buffer = bytearray(size_bytes)
        return bytes(buffer[: self.recv_into(buffer)])

    def _feed(self) -> int:
        count = super().recv_into(self._received)
        self.session.feed(self._received[:count])
        return count


class MessageLink:
    """A websocket's binary messages. Once it is encrypted, each of them holds the TLS records of one message."""

    def __init__(self, send: Callable[[bytes], Awaitable[None]], receive: Callable[[], Awaitable[object]]) -> None:
        self._send, self._receive = send, receive
        self._session: TlsSession | None = None

    async def encrypt(self, token: ClusterToken, *, server_side: bool) -> None:
        session = TlsSession(token, server_side=server_side)
        while True:
            if reply := session.shake_hands():
                await self._send(reply)
            if session.is_open:
                break
            session.feed(_as_bytes(await self._receive()))
        self._session = session

    def send(self, message: bytes) -> Awaitable[None]:
        return self._send(self._session.encrypt(message) if self._session else message)

    async def receive(self) -> object:
        if self._session is None:
            return await self._receive()
        while True:  # TLS has messages of its own too, such as the tickets that a server sends after the handshake
            self._session.feed(records := _as_bytes(await self._receive()))
            if count := self._session.decrypt_into(buffer := memoryview(bytearray(len(records)))):
                return bytes(buffer[:count])


def _as_bytes(message: object) -> bytes:
    if not isinstance(message, bytes):
        raise ProtocolError("a message must be bytes")
    return message
