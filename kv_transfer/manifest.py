"""Describes the KV that each rank holds, and works out which rank sends which heads to which."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from pydantic import NonNegativeInt

from baton_common.protocol.codec import ProtocolError
from baton_common.protocol.messages import Address, ModelFingerprint
from model_engine.cache.kv_pool import TILE
from model_engine.cache.state import LayerCacheSpec

CHUNK_BYTES = 4 << 20


class HeadRange(NamedTuple):
    """Some heads of one layer's state."""

    name: str
    first_head: int
    end_head: int
    is_sliding: bool = False


@dataclass(frozen=True, slots=True)
class KvHeadManifest:
    """The heads that each rank of a node holds. Two nodes compare these to reshard between TP and PP sizes."""

    fingerprint: ModelFingerprint
    ranks: tuple[tuple[HeadRange, ...], ...]

    @classmethod
    def of(cls, fingerprint: ModelFingerprint, states: Iterable[Iterable[LayerCacheSpec]]) -> "KvHeadManifest":
        def heads_of(spec: LayerCacheSpec) -> HeadRange:
            return HeadRange(spec.name, spec.heads.start, spec.heads.stop, spec.window is not None)

        return cls(fingerprint, tuple(tuple(map(heads_of, state)) for state in states))


@dataclass(frozen=True, slots=True)
class KvChannel:
    """The heads that one of the sender's ranks sends to one of the receiver's, on a connection of their own.

    Layers with a sliding window send other positions than the rest, and so have channels of their own.
    """

    source: NonNegativeInt
    target: NonNegativeInt
    parts: tuple[HeadRange, ...]
    address: Address | None = None  # the target rank's KV port, or None for the leader's


@lru_cache(64)
def channels_between(
    sender: KvHeadManifest, receiver: KvHeadManifest, addresses: tuple[Address | None, ...]
) -> tuple[KvChannel, ...]:
    """Finds a sending rank for each of the receiver's heads. Returns no channels if the models differ."""
    holders = defaultdict[str, list[tuple[int, HeadRange]]](list)
    channels = defaultdict[tuple[int, int, bool], list[HeadRange]](list)
    for source, parts in enumerate(sender.ranks):
        for part in parts:
            holders[part.name].append((source, part))
    for target, parts in enumerate(receiver.ranks):
        for name, head, end, is_sliding in parts:
            for source, part in holders[name]:  # in the order of their heads
                if part.first_head <= head < (reached := min(part.end_head, end)):
                    channels[source, target, is_sliding].append(HeadRange(name, head, reached, is_sliding))
                    head = reached
            if head < end or sender.fingerprint != receiver.fingerprint:
                return ()
    return tuple(
        KvChannel(source, target, tuple(parts), addresses[target]) for (source, target, _), parts in channels.items()
    )


class KvChunkLayout:
    """The sizes of a channel's chunks, in the portable form of `model_engine.cache.kv_pool`."""

    def __init__(self, state: Iterable[LayerCacheSpec]) -> None:
        specs = list(state)
        self.paged, self.recurrent = ([spec for spec in specs if spec.kind == kind] for kind in ("pages", "slot"))
        self.is_sliding = any(spec.window for spec in specs)
        self.position_bytes = sum(spec.size_bytes for spec in self.paged)
        self.slot_bytes = sum(spec.size_bytes for spec in self.recurrent)
        self.max_chunk_bytes = max(CHUNK_BYTES, TILE * self.position_bytes, self.slot_bytes)

    def next_chunk(self, positions: range, chunk_bytes: int = CHUNK_BYTES) -> range:
        """Returns the first of those positions that make up one chunk: whole tiles, where it can."""
        if (to_next_tile := -positions.start % TILE) or len(positions) < TILE:
            return positions[: to_next_tile or TILE]
        return positions[: max(1, min(len(positions), chunk_bytes // self.position_bytes) // TILE) * TILE]


@lru_cache(64)
def chunk_layout(parts: tuple[HeadRange, ...], held: tuple[LayerCacheSpec, ...]) -> KvChunkLayout:
    specs = {spec.name: spec for spec in held}
    for name, first, end, _ in parts:
        if name not in specs or not specs[name].heads.start <= first < end <= specs[name].heads.stop:
            raise ProtocolError("a channel names heads that its rank does not have")
    if len({specs[part.name].window is None for part in parts}) > 1:
        raise ProtocolError("a channel names layers with and without a sliding window")
    return KvChunkLayout(specs[name].narrowed(range(first, end)) for name, first, end, _ in parts)
