"""Asks for the cluster token on an HTTP route. The other side is `baton_common.net.endpoint`.

A challenge holds its own time and signature, so strangers who ask for any number of them use no memory.
Only one that was answered rightly is remembered, until it expires, so that no request can be played twice.
"""

import secrets
import struct
from collections.abc import Awaitable, Callable
from time import monotonic

from fastapi import Request, Response
from starlette.requests import ClientDisconnect

from baton_common.net.cluster_token import AuthChallenger, ClusterToken, WrongToken
from baton_common.net.endpoint import PROOF_HEADER, SCHEME, from_hex, purpose_of
from baton_common.protocol.codec import ProtocolError
from pd_master.api.bodies import read_body
from pd_master.api.connections import connection_of
from pd_master.api.responses import error_response
from pd_master.errors import RequestError

_MAX_BODY_BYTES = 4096
_LIFETIME_S = 30.0
_STAMP = struct.Struct("<d8s")  # when it expires, and noise


class ClusterTokenAuth:
    def __init__(self, token: ClusterToken) -> None:
        self._token = token
        self._own_secret = ClusterToken(secrets.token_hex(32))
        self._spent: dict[bytes, float] = {}

    async def __call__(self, request: Request, act: Callable[[bytes], Awaitable[bytes]]) -> Response:
        """`act` turns the request's body into the reply's."""
        if "origin" in request.headers:  # only browsers send it, and any page may post to a local port
            raise RequestError(403, "forbidden_origin", "A web page may not use this route.")
        try:
            body = await read_body(request, _MAX_BODY_BYTES)
        except ClientDisconnect:
            return Response(status_code=400)
        if not self._token:
            return Response(await _undisturbed(request, act(body)), media_type="application/json")
        try:
            challenger = self.check(request.headers.get("authorization", ""), purpose_of(request.scope["path"], body))
        except ProtocolError:
            refusal = error_response(RequestError(401, "invalid_cluster_token", "This route needs the cluster token."))
            refusal.headers["WWW-Authenticate"] = f"{SCHEME} {self.challenge().hex()}"
            return refusal
        reply = await _undisturbed(request, act(body))
        return Response(reply, headers={PROOF_HEADER: challenger.proof(reply).hex()}, media_type="application/json")

    def challenge(self) -> bytes:
        return self._sealed(_STAMP.pack(monotonic() + _LIFETIME_S, secrets.token_bytes(8)))

    def check(self, authorization: str, purpose: bytes) -> AuthChallenger:
        challenge, _, answer = authorization.removeprefix(f"{SCHEME} ").partition(".")
        challenger = AuthChallenger(self._token, purpose, from_hex(challenge))
        challenger.check(from_hex(answer))
        self._spend(challenger.challenge)
        return challenger

    def _spend(self, challenge: bytes) -> None:
        now, stamp = monotonic(), challenge[: _STAMP.size]
        while self._spent and self._spent[oldest := next(iter(self._spent))] < now:
            del self._spent[oldest]
        if not secrets.compare_digest(challenge, self._sealed(stamp)) or challenge in self._spent:
            raise WrongToken
        if (expiry := _STAMP.unpack(stamp)[0]) < now:
            raise WrongToken
        self._spent[challenge] = expiry

    def _sealed(self, stamp: bytes) -> bytes:
        return stamp + self._own_secret.sign(stamp)[: _STAMP.size]


async def _undisturbed(request: Request, action: Awaitable[bytes]) -> bytes:
    """A drain takes a while, and its connection must not be closed as idle meanwhile."""
    with connection_of(request.scope).held():
        return await action
