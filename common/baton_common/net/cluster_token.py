"""How two processes show each other that they know the cluster token, without sending it.

    listener  ->  challenge: a nonce
    dialler   ->  answer:    a nonce of its own, and a signature of both
    listener  ->  proof:     another signature of both

A signature is an HMAC-SHA256 that also covers the signer's side and the connection's purpose, so none is
of use anywhere else. The listener signs only after the dialler has, so a stranger who dials gets nothing
to test guesses against. A cluster without a token does the same with an empty one.
"""

import hashlib
import hmac
import secrets

from baton_common.protocol.codec import ProtocolError

CHALLENGE_BYTES = PROOF_BYTES = 32
ANSWER_BYTES = CHALLENGE_BYTES + PROOF_BYTES


class WrongClusterToken(ProtocolError):
    def __init__(self) -> None:
        super().__init__("the cluster token differs or is missing; give every process the same --cluster-token")


class ClusterToken:
    def __init__(self, secret: str | None = None) -> None:
        self._key = (secret or "").encode(errors="surrogateescape")

    def __bool__(self) -> bool:
        return bool(self._key)

    def sign(self, *parts: bytes) -> bytes:
        return hmac.digest(self._key, b"".join(hashlib.sha256(part).digest() for part in parts), "sha256")

    def verify(self, signature: object, *parts: bytes) -> None:
        if not (isinstance(signature, bytes) and hmac.compare_digest(signature, self.sign(*parts))):
            raise WrongClusterToken


class AuthChallenger:
    """The listener's side of the handshake."""

    def __init__(self, token: ClusterToken, purpose: bytes, challenge: bytes | None = None) -> None:
        self._token = token
        self._purpose = purpose
        self.challenge = challenge or secrets.token_bytes(CHALLENGE_BYTES)

    def check(self, answer: object) -> None:
        if not (isinstance(answer, bytes) and len(answer) == ANSWER_BYTES):
            raise ProtocolError("not an answer to the challenge")
        self._nonce, signature = answer[:CHALLENGE_BYTES], answer[CHALLENGE_BYTES:]
        self._token.verify(signature, b"dialler", self._purpose, self.challenge, self._nonce)

    def proof(self, reply: bytes = b"") -> bytes:
        """The listener's signature, which also covers `reply`. Call `check` first."""
        return self._token.sign(b"listener", self._purpose, self.challenge, self._nonce, reply)


class AuthResponder:
    """The dialler's side of the handshake."""

    def __init__(self, token: ClusterToken, purpose: bytes, challenge: object) -> None:
        if not (isinstance(challenge, bytes) and len(challenge) == CHALLENGE_BYTES):
            raise ProtocolError("not a challenge")
        nonce = secrets.token_bytes(CHALLENGE_BYTES)
        self._token = token
        self._subject = purpose, challenge, nonce
        self.answer = nonce + token.sign(b"dialler", *self._subject)

    def check(self, proof: object, reply: bytes = b"") -> None:
        self._token.verify(proof, b"listener", *self._subject, reply)
