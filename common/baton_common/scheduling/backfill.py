"""Backfill: how requests pass one that waits for room. The master's queue and each node's follow the same rule.

The first request in line that does not fit is *blocked*. Requests that fit are *backfilled* past it, but hold their
room only on loan. As soon as the blocked request would fit without them, it claims the room, and backfilling stops. The
backfilled requests get a short grace period in which to end. Those still in the way then are preempted and wait, as
they would have from the start. So backfill never keeps a blocked request from its room for longer than that period.

Batch schedulers instead let a job pass if it is sure to end in time. That would not do here: most requests set no
limit on their output, and a stream may end at any token.
"""

from baton_common.scheduling.slo import SloLimits

_GRACE_SHARE = 0.25
_RESERVE_DIVISOR = 8


def grace_s(limits: SloLimits) -> float:
    """Without a grace period, a busy pool would preempt where the next stream to end would have made room anyway."""
    return _GRACE_SHARE * limits.ttft_s


def backfill_reserve(total: int) -> int:
    """How many of a node's pages or slots backfill leaves free. A fuller pool would only be thrashed by it."""
    return total // _RESERVE_DIVISOR


def choices_to_reserve(choices: int, max_sequences: int) -> int:
    """Choices that start together share one prefill of their prompt, so they wait for room together.

    But queues are served in order, and all behind them would wait for a node to empty. So a request with many
    choices starts once a quarter of the node is free, and the choices that find no room then follow in turns.
    """
    return min(choices, max(1, max_sequences // 4))
