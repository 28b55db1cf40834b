"""What a transfer carries and between which ranks, in terms that mean the same on both ends."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from pydantic import NonNegativeInt

from baton_common.protocol.codec import ProtocolError
from baton_common.protocol.messages import Address, ModelFingerprint
from model_engine.cache.kv_pool import TILE
from model_engine.cache.state import StateSpec

CHUNK_BYTES = 4 << 20


class HeadRange(NamedTuple):
    """Some heads of one state."""

    name: str
    first_head: int
    end_head: int


@dataclass(frozen=True, slots=True)
class KvManifest:
    fingerprint: ModelFingerprint
    ranks: tuple[tuple[HeadRange, ...], ...]  # what each holds

    @classmethod
    def of(cls, fingerprint: ModelFingerprint, states: Iterable[Iterable[StateSpec]]) -> "KvManifest":
        ranks = (tuple(HeadRange(spec.name, spec.heads.start, spec.heads.stop) for spec in state) for state in states)
        return cls(fingerprint, tuple(ranks))


@dataclass(frozen=True, slots=True)
class KvChannel:
    """What one of the sender's ranks has for one of the receiver's."""

    source: NonNegativeInt
    target: NonNegativeInt
    parts: tuple[HeadRange, ...]
    address: Address | None = None  # unless it is that of the node


@lru_cache(64)
def channels_between(
    sender: KvManifest, receiver: KvManifest, addresses: tuple[Address | None, ...]
) -> tuple[KvChannel, ...]:
    """Each of the receiver's heads comes from one rank that has it. There are none if the models differ."""
    holders, channels = (
        defaultdict[str, list[tuple[int, HeadRange]]](list),
        defaultdict[tuple[int, int], list[HeadRange]](list),
    )
    for source, parts in enumerate(sender.ranks):
        for part in parts:
            holders[part.name].append((source, part))
    for target, parts in enumerate(receiver.ranks):
        for name, head, end in parts:
            for source, part in holders[name]:  # in the order of their heads
                if part.first_head <= head < (reached := min(part.end_head, end)):
                    channels[source, target].append(HeadRange(name, head, reached))
                    head = reached
            if head < end or sender.fingerprint != receiver.fingerprint:
                return ()
    return tuple(
        KvChannel(source, target, tuple(parts), addresses[target]) for (source, target), parts in channels.items()
    )


class ChunkLayout:
    """The sizes of some state, as `model_engine.cache.kv_pool` lays it out."""

    def __init__(self, state: Iterable[StateSpec]) -> None:
        specs = list(state)
        self.paged, self.recurrent = ([spec for spec in specs if spec.kind == kind] for kind in ("pages", "slot"))
        self.position_bytes = sum(spec.size_bytes for spec in self.paged)
        self.slot_bytes = sum(spec.size_bytes for spec in self.recurrent)
        self.max_chunk_bytes = max(CHUNK_BYTES, TILE * self.position_bytes, self.slot_bytes)

    def next_chunk(self, positions: range) -> range:
        """Whole tiles, where it can."""
        if (to_next_tile := -positions.start % TILE) or len(positions) < TILE:
            return positions[: to_next_tile or TILE]
        return positions[: max(1, min(len(positions), CHUNK_BYTES // self.position_bytes) // TILE) * TILE]


@lru_cache(64)
def chunk_layout(parts: tuple[HeadRange, ...], held: tuple[StateSpec, ...]) -> ChunkLayout:
    specs = {spec.name: spec for spec in held}
    for name, first, end in parts:
        if name not in specs or not specs[name].heads.start <= first < end <= specs[name].heads.stop:
            raise ProtocolError("a lane names heads that its rank does not have")
    return ChunkLayout(specs[name].narrowed(range(first, end)) for name, first, end in parts)
