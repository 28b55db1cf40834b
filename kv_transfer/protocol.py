"""What a sender and a receiver of KV say to each other.

A transfer has a control connection between the two leaders, and a data connection for each lane: each pair
of ranks that have heads of a layer in common. A rank has one port for both kinds and for probes, told apart by their
first byte. On each, both ends then prove the cluster token. The control connection carries three rpyc calls:

    reserve(Reserve) -> granted | busy | refused
    ... chunks of what the receiver lacks, on the data connections ...
    commit(Commit)   -> committed | busy | refused      or      cancel(Cancel)
"""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from common.messages import Attempt, Clip
from common.prefix_hash import prefix_hash
from common.wire import Codec
from kv_transfer.manifest import Lane, Manifest
from model_engine.sequence import Sequence

CONTROL, DATA, PROBE = b"C", b"D", b"P"
_TokenId = Annotated[int, Field(ge=0, lt=2**32)]


@dataclass(frozen=True, slots=True)
class Prefix:
    """The start of one choice's log."""

    choice: int
    length: PositiveInt
    hash: str

    @classmethod
    def of(cls, sequence: Sequence, length: int) -> "Prefix":
        return cls(
            sequence.choice, length, prefix_hash(sequence.token_ids[:length], sequence.cache_salt, sequence.clips)
        )

    def begins(self, sequence: Sequence) -> bool:
        """Whether the log starts with this prefix, and has a token after it to compute."""
        return self.length < len(sequence.token_ids) and self.hash == Prefix.of(sequence, self.length).hash


@dataclass(frozen=True, slots=True)
class Contents:
    """Whose KV this is. A handoff has one prefix, and a move one for each choice that has gone its own way."""

    attempt: Attempt
    prefixes: Annotated[tuple[Prefix, ...], Field(min_length=1)]
    stem_tokens: NonNegativeInt = 0  # the prefixes are the same this far


@dataclass(frozen=True, slots=True)
class Reserve:
    contents: Contents
    manifest: Manifest
    # The first prefix in full, so that the receiver can look for it in its cache.
    token_ids: tuple[_TokenId, ...]
    cache_salt: str
    clips: tuple[Clip, ...] = ()


@dataclass(frozen=True, slots=True)
class Commit:
    lease: str
    contents: Contents
    checksums: tuple[str, ...]  # of each lane


@dataclass(frozen=True, slots=True)
class Cancel:
    lease: str


@dataclass(frozen=True, slots=True)
class Verdict:
    outcome: Literal["granted", "committed", "busy", "refused"]
    lease: str = ""
    # Of a grant: the positions that the first prefix need not bring, and those that the others need not.
    held_tokens: NonNegativeInt = 0
    shared_tokens: NonNegativeInt = 0
    lanes: tuple[Lane, ...] = ()
    reason: str = ""


RESERVE = Codec[Reserve](Reserve)
COMMIT = Codec[Commit](Commit)
CANCEL = Codec[Cancel](Cancel)
VERDICT = Codec[Verdict](Verdict)
