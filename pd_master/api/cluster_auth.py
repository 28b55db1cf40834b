"""Challenge-response authentication of an HTTP route by the cluster token. The client is `baton_common.net.endpoint`.

A challenge holds its own expiry and signature, so unauthenticated clients who ask for many use no memory. Only one that
was answered correctly is remembered, until it expires, so that no request can be replayed.
"""

import secrets
import struct
from collections.abc import Awaitable, Callable
from time import monotonic

from fastapi import Request, Response
from starlette.requests import ClientDisconnect

from baton_common.net.cluster_token import AuthChallenger, ClusterToken, WrongClusterToken
from baton_common.net.endpoint import PROOF_HEADER, SCHEME, from_hex, request_digest
from baton_common.protocol.codec import ProtocolError
from pd_master.api.bodies import read_body
from pd_master.api.connections import connection_of
from pd_master.api.responses import error_response
from pd_master.errors import RequestError

_MAX_BODY_BYTES = 4096
_LIFETIME_S = 30.0
_STAMP = struct.Struct("<d8s")  # a challenge's expiry time and a nonce


class ClusterTokenAuth:
    def __init__(self, token: ClusterToken) -> None:
        self._token = token
        self._own_secret = ClusterToken(secrets.token_hex(32))
        self._used: dict[bytes, float] = {}

    async def __call__(self, request: Request, handler: Callable[[bytes], Awaitable[bytes]]) -> Response:
        """Authenticates the request, and calls `handler` to turn its body into the reply's body."""
        if "origin" in request.headers:  # only browsers send it, and any page may post to a local port
            raise RequestError(403, "forbidden_origin", "A web page may not use this route.")
        try:
            body = await read_body(request, _MAX_BODY_BYTES)
        except ClientDisconnect:
            return Response(status_code=400)
        authorization, purpose = request.headers.get("authorization", ""), request_digest(request.scope["path"], body)
        try:
            challenger = self.check(authorization, purpose) if self._token else None
        except ProtocolError:
            error = RequestError(401, "invalid_cluster_token", "This route needs the cluster token.")
            return error_response(error, headers={"WWW-Authenticate": f"{SCHEME} {self.challenge().hex()}"})
        with connection_of(request.scope).held():  # a drain takes a while, and must not be closed as idle meanwhile
            reply = await handler(body)
        headers = {PROOF_HEADER: challenger.proof(reply).hex()} if challenger else None
        return Response(reply, headers=headers, media_type="application/json")

    def challenge(self) -> bytes:
        return self._signed(_STAMP.pack(monotonic() + _LIFETIME_S, secrets.token_bytes(8)))

    def check(self, authorization: str, purpose: bytes) -> AuthChallenger:
        challenge, _, answer = authorization.removeprefix(f"{SCHEME} ").partition(".")
        challenger = AuthChallenger(self._token, purpose, from_hex(challenge))
        challenger.check(from_hex(answer))
        self._use_once(challenger.challenge)
        return challenger

    def _use_once(self, challenge: bytes) -> None:
        now, stamp = monotonic(), challenge[: _STAMP.size]
        while self._used and self._used[oldest := next(iter(self._used))] < now:
            del self._used[oldest]
        if not secrets.compare_digest(challenge, self._signed(stamp)) or challenge in self._used:
            raise WrongClusterToken
        if (expiry := _STAMP.unpack(stamp)[0]) < now:
            raise WrongClusterToken
        self._used[challenge] = expiry

    def _signed(self, stamp: bytes) -> bytes:
        return stamp + self._own_secret.sign(stamp)[: _STAMP.size]
