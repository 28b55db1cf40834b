"""What a transfer carries, in terms that mean the same on both ends."""

from dataclasses import dataclass

from common.messages import Fingerprint
from model_engine.cache.state import StateSpec

_CHUNK_BYTES = 4 << 20


@dataclass(frozen=True, slots=True)
class Manifest:
    """A prefix travels as one record for each position, in order, and then the slot's record if there is one."""

    fingerprint: Fingerprint
    state: tuple[StateSpec, ...]

    @property
    def position_bytes(self) -> int:
        return sum(spec.size_bytes for spec in self.state if spec.kind == "pages")

    @property
    def slot_bytes(self) -> int:
        return sum(spec.size_bytes for spec in self.state if spec.kind == "slot")

    @property
    def chunk_positions(self) -> int:
        return max(1, _CHUNK_BYTES // self.position_bytes)

    @property
    def max_chunk_bytes(self) -> int:
        return max(self.chunk_positions * self.position_bytes, self.slot_bytes)
