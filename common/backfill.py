"""How requests pass one that waits for room. The master's queue and each node's follow the same rule.

The first in line that does not fit is the *waiter*. Whatever fits may pass it, but holds its room only on loan. As soon
as the waiter would fit without the *passers*, it claims the room, and no more pass. They have a short grace in which to
end. Those that are still in its way then give up their KV and wait, as they would have from the start. So passers never
keep the waiter from its room for longer than the grace.

Batch schedulers instead let a job pass if it is sure to end in time. That would not do here: most requests set no
limit on their answer, and a stream may end at any token.
"""

from common.latency import Limits

_GRACE_SHARE = 0.25
_KEPT_PART = 8


def grace_s(limits: Limits) -> float:
    """Without it, a busy pool would pre-empt a passer where the next stream to end would have made room anyway."""
    return _GRACE_SHARE * limits.ttft_s


def kept_from_passers(total: int) -> int:
    """Of a node's pages or slots. A pool with less than that free is simply full, and passers would only thrash it."""
    return total // _KEPT_PART
