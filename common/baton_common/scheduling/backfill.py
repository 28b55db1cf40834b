"""How requests pass one that waits for room. The master's queue and each node's follow the same rule.

The first in line that does not fit is the *waiter*. Whatever fits may pass it, but holds its room only on loan. As soon
as the waiter would fit without the *passers*, it claims the room, and no more pass. They have a short grace in which to
end. Those that are still in its way then give up their KV and wait, as they would have from the start. So passers never
keep the waiter from its room for longer than the grace.

Batch schedulers instead let a job pass if it is sure to end in time. That would not do here: most requests set no
limit on their answer, and a stream may end at any token.
"""

from baton_common.scheduling.slo import SloLimits

_GRACE_SHARE = 0.25
_KEPT_PART = 8


def grace_s(limits: SloLimits) -> float:
    """Without it, a busy pool would pre-empt a passer where the next stream to end would have made room anyway."""
    return _GRACE_SHARE * limits.ttft_s


def backfill_reserve(total: int) -> int:
    """Of a node's pages or slots. A pool with less than that free is simply full, and passers would only thrash it."""
    return total // _KEPT_PART


def choices_to_reserve(choices: int, max_sequences: int) -> int:
    """Choices that start together share one reading of their prompt, so they wait for room together.

    But queues are served in order, and all behind them would wait for a node to empty. So many choices
    start once a quarter of the node is free, and those that find no room then follow in turns.
    """
    return min(choices, max(1, max_sequences // 4))
