"""The last minutes' TTFT, ITL and token counts for the live page, in slots of a few seconds."""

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
class _LatencyTimeSlice:
    ttft: LatencyHistogram = field(default_factory=LatencyHistogram)
    itl: LatencyHistogram = field(default_factory=LatencyHistogram)
    counts: Counter[str] = field(default_factory=Counter)

    def merge(self, other: "_LatencyTimeSlice") -> None:
        self.ttft.update(other.ttft)
        self.itl.update(other.itl)
        self.counts.update(other.counts)

    def describe(self) -> dict[str, Any]:
        counts = {name: self.counts[name] for name in _COUNTS}
        return {"ttft_s": self.ttft.percentiles(), "itl_s": self.itl.percentiles(), **counts}


class LatencyHistory:
    def __init__(self) -> None:
        self._slots: dict[int, _LatencyTimeSlice] = {}

    def add_token(self, ttft_s: float | None, itl_s: float | None, at: float) -> None:
        slot = self._slot_at(at)
        slot.counts["tokens"] += 1
        if ttft_s is not None:
            slot.ttft.add(ttft_s)
        if itl_s is not None:
            slot.itl.add(itl_s)

    def add_accepted_token(self, at: float) -> None:
        self._slot_at(at).counts["accepted_tokens"] += 1

    def add_prompt(self, tokens: int, cached_tokens: int, at: float) -> None:
        self._slot_at(at).counts.update(prompt_tokens=tokens, cached_tokens=cached_tokens)

    def add_slo_result(self, met_slo: bool | None, at: float) -> None:
        if met_slo is not None:
            self._slot_at(at).counts["met" if met_slo else "missed"] += 1

    def describe(self, now: float) -> dict[str, Any]:
        """Lists the slots oldest first. The last one is still filling."""
        current = int(now // SLOT_S)
        slots = [self._slots.get(number) or _LatencyTimeSlice() for number in range(current - SLOTS + 1, current + 1)]
        minute = _LatencyTimeSlice()
        for slot in slots[-_RECENT_SLOTS:]:
            minute.merge(slot)
        minute_s = now - (current - _RECENT_SLOTS + 1) * SLOT_S
        return {
            "last_minute": {**minute.describe(), "tokens_per_second": round(minute.counts["tokens"] / minute_s, 2)},
            "slot_s": SLOT_S,
            "slots": [slot.describe() for slot in slots],
        }

    def _slot_at(self, at: float) -> _LatencyTimeSlice:
        number = int(at // SLOT_S)
        if number not in self._slots:
            self._slots = {kept: slot for kept, slot in self._slots.items() if kept > number - SLOTS}
            self._slots[number] = _LatencyTimeSlice()
        return self._slots[number]
