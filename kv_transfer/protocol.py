"""What a sender and a receiver of KV say to each other.

A handoff has two connections to the receiver's one port, told apart by their first byte. The control
connection carries three rpyc calls, and the data connection the KV itself:

    reserve(Reserve) -> granted | busy | refused
    ... chunks on the data connection ...
    commit(Commit)   -> committed | busy | refused      or      cancel(Cancel)
"""

from dataclasses import dataclass
from typing import Literal

from pydantic import PositiveInt

from common.messages import Attempt, Continue
from common.prefix_hash import prefix_hash
from common.wire import Codec
from kv_transfer.manifest import Manifest

CONTROL, DATA = b"C", b"D"
MAX_MESSAGE_BYTES = 1 << 20


@dataclass(frozen=True, slots=True)
class Prefix:
    """Whose KV this is."""

    attempt: Attempt
    length: PositiveInt
    hash: str

    @classmethod
    def of(cls, order: Continue, length: int) -> "Prefix":
        return cls(order.attempt, length, prefix_hash(order.stem[:length], order.cache_salt))

    def begins(self, order: Continue) -> bool:
        """Whether the log of each choice starts with this prefix, and has a token after it to compute."""
        shortest = len(order.prompt) + min(len(choice.token_ids) for choice in order.choices)
        return self.length < shortest and self.length <= len(order.stem) and self == Prefix.of(order, self.length)


@dataclass(frozen=True, slots=True)
class Reserve:
    prefix: Prefix
    manifest: Manifest


@dataclass(frozen=True, slots=True)
class Commit:
    lease: str
    prefix: Prefix
    checksum: str


@dataclass(frozen=True, slots=True)
class Cancel:
    lease: str


@dataclass(frozen=True, slots=True)
class Verdict:
    outcome: Literal["granted", "committed", "busy", "refused"]
    lease: str = ""
    reason: str = ""


RESERVE = Codec[Reserve](Reserve)
COMMIT = Codec[Commit](Commit)
CANCEL = Codec[Cancel](Cancel)
VERDICT = Codec[Verdict](Verdict)
