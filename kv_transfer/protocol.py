"""What a sender and a receiver of KV say to each other.

A transfer has a control connection between the two leaders, and a data connection for each channel: each pair
of ranks that have heads of a layer in common. A rank has one port for both kinds and for probes, told apart by their
first byte. On each, both ends then prove the cluster token. The control connection carries three rpyc calls:

    reserve -> granted | busy | refused
    ... chunks of what the receiver lacks, on the data connections ...
    commit  -> committed | busy | refused      or      cancel
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

from pydantic import Field, NonNegativeInt, PositiveInt

from baton_common.protocol.codec import MessageCodec
from baton_common.protocol.messages import Attempt, MediaItem
from baton_common.protocol.prefix_hash import prefix_hash
from kv_transfer.manifest import KvChannel, KvChunkLayout, KvHeadManifest
from model_engine.scheduling.sequence import Sequence

CONTROL, DATA, PROBE = b"C", b"D", b"P"
_TokenId = Annotated[int, Field(ge=0, lt=2**32)]


@dataclass(frozen=True, slots=True)
class KvPrefixInfo:
    """The leading tokens of one choice, whose KV is sent."""

    choice: int
    length: PositiveInt
    hash: str
    window_start: NonNegativeInt = 0  # the first position that the sender has in its sliding layers

    @classmethod
    def of(cls, sequence: Sequence, length: int) -> "KvPrefixInfo":
        window = sequence.table and sequence.table.window
        digest = prefix_hash(sequence.token_ids[:length], sequence.kv_salt, sequence.media_items)
        return cls(sequence.choice, length, digest, window.start_after(length) if window else 0)

    def begins(self, sequence: Sequence) -> bool:
        """Whether the log starts with this prefix, and has a token after it to compute."""
        return self.length < len(sequence.token_ids) and self.hash == KvPrefixInfo.of(sequence, self.length).hash


@dataclass(frozen=True, slots=True)
class KvTransferContents:
    """Whose KV a transfer carries. A handoff has one prefix, and a migration one for each choice that has forked."""

    attempt: Attempt
    prefixes: Annotated[tuple[KvPrefixInfo, ...], Field(min_length=1)]
    common_tokens: NonNegativeInt = 0  # the prefixes are the same this far; for a cache, where the prompt ends
    cache_only: bool = False  # no request will claim it, so it is left in the receiver's prefix cache


@dataclass(frozen=True, slots=True)
class ReserveKvMessage:
    plan: KvTransferContents
    manifest: KvHeadManifest
    # The first prefix in full, so that the receiver can look for it in its cache.
    token_ids: tuple[_TokenId, ...]
    cache_salt: str
    media_items: tuple[MediaItem, ...] = ()
    numerics: str = ""  # see `LeaseTable.numerics`


@dataclass(frozen=True, slots=True)
class CommitKvMessage:
    lease: str
    plan: KvTransferContents
    checksums: tuple[str, ...]  # one for each channel


@dataclass(frozen=True, slots=True)
class CancelKvMessage:
    lease: str


@dataclass(frozen=True, slots=True)
class TransferReply:
    outcome: Literal["granted", "committed", "busy", "refused"]
    lease: str = ""
    # In a grant: the first prefix's tokens that the receiver has cached, and those that the others share with it.
    cached_tokens: NonNegativeInt = 0
    shared_tokens: NonNegativeInt = 0
    channels: tuple[KvChannel, ...] = ()
    reason: str = ""
    window_starts: tuple[NonNegativeInt, ...] = ()  # for each prefix, from where the sliding layers' KV is wanted


RESERVE = MessageCodec[ReserveKvMessage](ReserveKvMessage)
COMMIT = MessageCodec[CommitKvMessage](CommitKvMessage)
CANCEL = MessageCodec[CancelKvMessage](CancelKvMessage)
REPLY = MessageCodec[TransferReply](TransferReply)


class KvSegment(NamedTuple):
    table: int  # the index of the prefix, and so of its block table
    positions: range | None  # None stands for the recurrent state


def kv_segments(plan: KvTransferContents, grant: TransferReply, layout: KvChunkLayout) -> Iterator[KvSegment]:
    """Yields what a channel carries, in order. Both of its ends follow this, so chunks need no headers."""
    for index, prefix in enumerate(plan.prefixes):
        start = grant.shared_tokens if index else grant.cached_tokens
        positions = range(grant.window_starts[index] if layout.is_sliding else start, prefix.length)
        if positions and layout.position_bytes:
            yield KvSegment(index, positions)
        if layout.slot_bytes:
            yield KvSegment(index, None)
