"""A master or a config server, as another process of the cluster reaches it.

A route that needs the cluster token answers 401 with a challenge. The same request is then sent again with
the answer, which covers its path and body, and the reply carries the server's proof. That path is the route's
own, without the URL's prefix, since the server sees only what is left once a proxy has stripped the prefix.
"""

import hashlib
import json
import ssl
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

from baton_common.errors import first_line
from baton_common.net.cluster_token import AuthResponder, ClusterToken, WrongClusterToken
from baton_common.net.http import API_ROOT, bearer_header, client_tls_context, parse_url
from baton_common.net.listeners import is_loopback
from baton_common.protocol.codec import ProtocolError
from baton_common.protocol.messages import Address

SCHEME = "Baton"  # of `WWW-Authenticate` and `Authorization`
PROOF_HEADER = "Authentication-Info"
_MAX_REPLY_BYTES = 1 << 20
_PATH_MARKS = "/%:@!$&'()*+,;="  # the characters that a path may hold unescaped
CALL_ERRORS = (OSError, HTTPException, ProtocolError)  # everything that `HttpEndpoint.call` raises


def request_digest(path: str, body: bytes) -> bytes:
    return hashlib.sha256(body).digest() + path.encode()


def from_hex(text: str) -> bytes:
    try:
        return bytes.fromhex(text)
    except ValueError:
        return b""


@dataclass(frozen=True)
class HttpEndpoint:
    address: Address
    secure: bool = False
    ca_file: Path | None = None
    prefix: str = ""  # the path under which a proxy serves it, without a final slash

    @classmethod
    def parse(cls, url: str, flag: str, ca_file: Path | None = None) -> Self:
        parts = parse_url(url, flag)
        secure = parts.scheme == "https"
        address = Address(parts.hostname or "", parts.port or (443 if secure else 80))
        return cls(address, secure, ca_file, quote(parts.path, _PATH_MARKS))

    def __str__(self) -> str:
        """`parse` reads it back as the same endpoint, which is how one travels through the config server."""
        return self.url_of(API_ROOT if self.prefix.endswith(API_ROOT) else "")

    def url_of(self, path: str) -> str:
        return f"{'https' if self.secure else 'http'}://{self.address}{self.prefix}{path}"

    def tls(self) -> ssl.SSLContext | None:
        if not self.secure:
            return None
        context = client_tls_context(self.ca_file)
        # Nodes on this machine dial loopback, and must still accept a certificate for the server's public name.
        context.check_hostname = not (self.ca_file and is_loopback(self.address.host))
        return context

    def status_of(self, path: str, timeout_s: float) -> int:
        return self._request("GET", path, None, {}, timeout_s)[0].status

    def call(self, path: str, content: Any, token: ClusterToken, timeout_s: float, api_key: str | None = None) -> bytes:
        """Posts JSON to a route that may need the cluster token."""
        body, headers = json.dumps(content).encode(), bearer_header(api_key)
        reply, data = self._request("POST", path, body, headers, timeout_s)
        scheme, _, challenge = reply.getheader("WWW-Authenticate", "").partition(" ")
        if scheme == SCHEME:
            responder = AuthResponder(token, request_digest(path, body), from_hex(challenge))
            headers = {"Authorization": f"{SCHEME} {challenge}.{responder.answer.hex()}"}
            reply, data = self._request("POST", path, body, headers, timeout_s)
            if reply.status in (200, 401):
                responder.check(from_hex(reply.getheader(PROOF_HEADER, "")), data)
        elif reply.status == 200 and token:
            raise WrongClusterToken
        if reply.status != 200:
            raise ProtocolError(_error_message(reply, data))
        return data

    def _request(
        self, method: str, path: str, body: bytes | None, headers: Mapping[str, str], timeout_s: float
    ) -> tuple[HTTPResponse, bytes]:
        connection = HTTPConnection(*self.address, timeout_s)
        if self.secure:
            connection = HTTPSConnection(*self.address, timeout=timeout_s, context=self.tls())
        with closing(connection):
            connection.request(method, self.prefix + path, body, headers)
            with connection.getresponse() as reply:
                return reply, reply.read(_MAX_REPLY_BYTES)


def why_unreachable(error: BaseException) -> str:
    """Says in a few words why a server could not be reached."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"certificate verify failed: {error.verify_message.rstrip('.')}; see --tls-ca"
    return first_line(error)


def _error_message(reply: HTTPResponse, data: bytes) -> str:
    try:
        message = str(json.loads(data)["error"]["message"])
    except (ValueError, TypeError, KeyError, RecursionError):
        return f"it answered with status {reply.status}"
    return message if message.isprintable() else repr(message)
