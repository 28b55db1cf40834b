"""Which part of the model a rank holds."""

from dataclasses import dataclass
from typing import NamedTuple

from baton_common.errors import SetupError
from model_engine.weights.quantization import GROUP


class HeadRanges(NamedTuple):
    queries: range
    keys: range

    @property
    def rotated(self) -> int:
        return len(self.queries) + len(self.keys)


@dataclass(frozen=True)
class ShardLayout:
    tp: int = 1
    pp: int = 1
    rank: int = 0

    @property
    def ranks(self) -> int:
        return self.tp * self.pp

    @property
    def leader(self) -> int:
        return self.ranks - self.tp

    @property
    def leads(self) -> bool:
        return self.rank == self.leader

    @property
    def stage(self) -> int:
        return self.rank // self.tp

    @property
    def tp_rank(self) -> int:
        return self.rank % self.tp

    @property
    def is_last(self) -> bool:
        return self.stage == self.pp - 1

    @property
    def tp_group(self) -> range:
        """The ranks of its stage, itself included."""
        return range(self.stage * self.tp, (self.stage + 1) * self.tp)

    def layers(self, count: int, tail: int = 1) -> range:
        """This stage's layers. The last `tail` of them stay together."""
        _require("--pp", self.pp, count - tail + 1, "layers")
        if count // self.pp >= tail:
            return _part(count, self.pp, self.stage)
        return range(count - tail, count) if self.is_last else _part(count - tail, self.pp - 1, self.stage)

    def divide(self, count: int, name: str) -> range:
        _require("--tp", self.tp, count, name)
        return _part(count, self.tp, self.tp_rank)

    def heads(self, queries: int, keys: int) -> HeadRanges:
        """This rank's heads. Queries stay with their KV head, and several ranks share one if there are too few."""
        _require("--tp", self.tp, queries, "attention heads")
        group = queries // keys
        if self.tp <= keys:
            own = _part(keys, self.tp, self.tp_rank)
            return HeadRanges(scaled(own, group), own)
        key = next(key for key in range(keys) if self.tp_rank in _part(self.tp, keys, key))
        sharers = _part(self.tp, keys, key)
        return HeadRanges(
            scaled(_part(group, len(sharers), sharers.index(self.tp_rank)), 1, key * group), range(key, key + 1)
        )

    def features(self, count: int) -> range:
        return self.all_features(count)[self.tp_rank]

    def all_features(self, count: int) -> list[range]:
        """The features of each rank of a stage. The cuts fall between quantization groups where they can."""
        _require("--tp", self.tp, count, "features in a layer")
        unit = GROUP if count % GROUP == 0 and count // GROUP >= self.tp else 1
        return [scaled(_part(count // unit, self.tp, index), unit) for index in range(self.tp)]


def scaled(heads: range, width: int, offset: int = 0) -> range:
    """Converts a range of heads to the range of their features."""
    return range(offset + heads.start * width, offset + heads.stop * width)


def _part(count: int, parts: int, index: int) -> range:
    """Divides `count` into nearly equal ranges, the longer ones first, and returns the one of that index."""
    size, extra = divmod(count, parts)
    start = index * size + min(index, extra)
    return range(start, start + size + (index < extra))


def _require(flag: str, parts: int, count: int, name: str) -> None:
    if parts > count:
        raise SetupError(f"{flag} is {parts}, but the model has only {count} {name} to divide.")
