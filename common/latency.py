"""What it means for an answer to come in time. The master and `baton bench` judge alike."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean


def tail_gap_s(gaps_s: Sequence[float]) -> float | None:
    """The mean of an answer's longest tenth of gaps. A mean of all would hide a stall, and so would a percentile."""
    return fmean(heapq.nlargest(max(1, len(gaps_s) // 10), gaps_s)) if gaps_s else None


@dataclass(frozen=True)
class Limits:
    ttft_s: float
    itl_s: float

    def met_by(self, ttft_s: float, gaps_s: Sequence[float]) -> bool:
        return ttft_s <= self.ttft_s and (tail_gap_s(gaps_s) or 0) <= self.itl_s
