"""What a transfer carries and between which ranks, in terms that mean the same on both ends."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from pydantic import NonNegativeInt

from common.messages import Address, Fingerprint
from common.wire import ProtocolError
from model_engine.cache.pool import TILE
from model_engine.cache.state import StateSpec

CHUNK_BYTES = 4 << 20


class Part(NamedTuple):
    """Some heads of one state."""

    name: str
    first_head: int
    end_head: int


@dataclass(frozen=True, slots=True)
class Manifest:
    fingerprint: Fingerprint
    ranks: tuple[tuple[Part, ...], ...]  # what each holds

    @classmethod
    def of(cls, fingerprint: Fingerprint, states: Iterable[Iterable[StateSpec]]) -> "Manifest":
        ranks = (tuple(Part(spec.name, spec.heads.start, spec.heads.stop) for spec in state) for state in states)
        return cls(fingerprint, tuple(ranks))


@dataclass(frozen=True, slots=True)
class Lane:
    """What one of the sender's ranks has for one of the receiver's."""

    source: NonNegativeInt
    target: NonNegativeInt
    parts: tuple[Part, ...]
    address: Address | None = None  # unless it is that of the node


@lru_cache(64)
def lanes_between(sender: Manifest, receiver: Manifest, addresses: tuple[Address | None, ...]) -> tuple[Lane, ...]:
    """Each of the receiver's heads comes from one rank that has it. There are none if the models differ."""
    holders, lanes = defaultdict[str, list[tuple[int, Part]]](list), defaultdict[tuple[int, int], list[Part]](list)
    for source, parts in enumerate(sender.ranks):
        for part in parts:
            holders[part.name].append((source, part))
    for target, parts in enumerate(receiver.ranks):
        for name, head, end in parts:
            for source, part in holders[name]:  # in the order of their heads
                if part.first_head <= head < (reached := min(part.end_head, end)):
                    lanes[source, target].append(Part(name, head, reached))
                    head = reached
            if head < end or sender.fingerprint != receiver.fingerprint:
                return ()
    return tuple(Lane(source, target, tuple(parts), addresses[target]) for (source, target), parts in lanes.items())


class Form:
    """The sizes of some state, as `model_engine.cache.pool` lays it out."""

    def __init__(self, state: Iterable[StateSpec]) -> None:
        specs = list(state)
        self.paged, self.slotted = ([spec for spec in specs if spec.kind == kind] for kind in ("pages", "slot"))
        self.position_bytes = sum(spec.size_bytes for spec in self.paged)
        self.slot_bytes = sum(spec.size_bytes for spec in self.slotted)
        self.max_chunk_bytes = max(CHUNK_BYTES, TILE * self.position_bytes, self.slot_bytes)

    def next_chunk(self, positions: range) -> range:
        """Whole tiles, where it can."""
        if (to_next_tile := -positions.start % TILE) or len(positions) < TILE:
            return positions[: to_next_tile or TILE]
        return positions[: max(1, min(len(positions), CHUNK_BYTES // self.position_bytes) // TILE) * TILE]


@lru_cache(64)
def form_of(parts: tuple[Part, ...], held: tuple[StateSpec, ...]) -> Form:
    specs = {spec.name: spec for spec in held}
    for name, first, end in parts:
        if name not in specs or not specs[name].heads.start <= first < end <= specs[name].heads.stop:
            raise ProtocolError("a lane names heads that its rank does not have")
    return Form(specs[name].narrowed(range(first, end)) for name, first, end in parts)
