"""The SLOs for TTFT and ITL. The master and `baton bench` both judge a request by these rules."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

# Overdue requests get one turn in this many. With more turns, an overload would make every request late.
OVERDUE_TURN = 4
# A node's *spread* is how much longer than predicted the worst tenth of its steps take. This is the first guess.
PRIOR_SPREAD = 1.15
_PLANNED_SHARE = 0.97  # the rest of a gap goes by between steps, and on the way to the client
_SPREAD_MARGIN = 1.5  # one stream sees only a few steps, so its worst may be worse than the node's


def tail_gap_s(gaps_s: Sequence[float]) -> float | None:
    """The mean of a request's longest tenth of ITLs. A mean of all would hide a stall, and so would a percentile."""
    return fmean(heapq.nlargest(max(1, len(gaps_s) // 10), gaps_s)) if gaps_s else None


@dataclass(frozen=True)
class SloLimits:
    ttft_s: float = 10.0
    itl_s: float = 0.3

    @property
    def overdue_s(self) -> float:
        """A request that has waited this long is overdue, and gets regular turns so that it does not starve."""
        return 3 * self.ttft_s

    def step_s(self, spread: float = PRIOR_SPREAD) -> float:
        """The longest that a step may be predicted to take, if its streams are to meet the ITL SLO."""
        return _PLANNED_SHARE * self.itl_s / (1 + _SPREAD_MARGIN * (spread - 1))

    def met_by(self, ttft_s: float, gaps_s: Sequence[float]) -> bool:
        return ttft_s <= self.ttft_s and (tail_gap_s(gaps_s) or 0) <= self.itl_s
