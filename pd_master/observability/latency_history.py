"""Latencies and counts, in slots of a few seconds."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

SLOT_S = 5
SLOTS = 60
_RECENT_SLOTS = 12
_BUCKET_RATIO = 1.04  # so a percentile is within 2% of the truth
_SHORTEST_S = 1e-5
_COUNTS = ("tokens", "accepted_tokens", "met", "missed", "prompt_tokens", "cached_tokens")


class LatencyHistogram(Counter[int]):
    """A histogram whose buckets grow by a constant ratio."""

    def add(self, seconds: float) -> None:
        self[round(math.log(max(seconds, _SHORTEST_S), _BUCKET_RATIO))] += 1

    def percentiles(self) -> dict[str, float] | None:
        if not self:
            return None
        seen, total, found = 0, self.total(), dict[str, float]()
        for bucket in sorted(self):
            seen += self[bucket]
            for percent in (50, 90, 99):
                if 100 * seen >= percent * total:
                    found.setdefault(f"p{percent}", round(_BUCKET_RATIO**bucket, 6))
        return found


@dataclass
class _TimeBucket:
    first_tokens: LatencyHistogram = field(default_factory=LatencyHistogram)
    gaps: LatencyHistogram = field(default_factory=LatencyHistogram)
    counts: Counter[str] = field(default_factory=Counter)

    def absorb(self, other: "_TimeBucket") -> None:
        self.first_tokens.update(other.first_tokens)
        self.gaps.update(other.gaps)
        self.counts.update(other.counts)

    def describe(self) -> dict[str, Any]:
        counts = {name: self.counts[name] for name in _COUNTS}
        return {"ttft_s": self.first_tokens.percentiles(), "itl_s": self.gaps.percentiles(), **counts}


class LatencyHistory:
    def __init__(self) -> None:
        self._slots: dict[int, _TimeBucket] = {}

    def add_token(self, ttft_s: float | None, gap_s: float | None, at: float) -> None:
        slot = self._slot_at(at)
        slot.counts["tokens"] += 1
        if ttft_s is not None:
            slot.first_tokens.add(ttft_s)
        if gap_s is not None:
            slot.gaps.add(gap_s)

    def add_early_token(self, at: float) -> None:
        self._slot_at(at).counts["accepted_tokens"] += 1

    def add_prompt(self, tokens: int, cached_tokens: int, at: float) -> None:
        self._slot_at(at).counts.update(prompt_tokens=tokens, cached_tokens=cached_tokens)

    def add_verdict(self, within_limits: bool | None, at: float) -> None:
        if within_limits is not None:
            self._slot_at(at).counts["met" if within_limits else "missed"] += 1

    def describe(self, now: float) -> dict[str, Any]:
        """The slots are oldest first, and the last is still filling."""
        current = int(now // SLOT_S)
        slots = [self._slots.get(number) or _TimeBucket() for number in range(current - SLOTS + 1, current + 1)]
        minute = _TimeBucket()
        for slot in slots[-_RECENT_SLOTS:]:
            minute.absorb(slot)
        minute_s = now - (current - _RECENT_SLOTS + 1) * SLOT_S
        return {
            "last_minute": {**minute.describe(), "tokens_per_second": round(minute.counts["tokens"] / minute_s, 2)},
            "slot_s": SLOT_S,
            "slots": [slot.describe() for slot in slots],
        }

    def _slot_at(self, at: float) -> _TimeBucket:
        number = int(at // SLOT_S)
        if number not in self._slots:
            self._slots = {kept: slot for kept, slot in self._slots.items() if kept > number - SLOTS}
            self._slots[number] = _TimeBucket()
        return self._slots[number]
