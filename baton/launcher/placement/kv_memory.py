"""How much of a host's free memory each KV pool gets."""

from collections.abc import Sequence

from baton.launcher.replicas import NoHostCapacity
from baton_common.settings import NodeSettings

_LEAST_PART = 0.05  # a pool that would get less than this part of an even share is refused


def kv_share(settings: NodeSettings, held: Sequence[float], starting: int, pools: int) -> float:
    """The share of free memory for each of `starting` new pools, on a host that will have `pools` in all.

    `held` are the shares of the running pools. A pool never shrinks, and its memory looks free until it is used. So a
    late pool may go beyond --kv-memory-fraction, but it always leaves some memory, and the sum never exceeds 1.
    """
    fraction = settings.kv_memory_fraction
    fair = fraction / pools
    if settings.kv_tokens is not None:
        return fair
    share = min(fair, max((fraction - sum(held)) / starting, (1 - sum(held)) / (starting + 1)))
    if share < _LEAST_PART * fair:
        raise NoHostCapacity(
            f"The running nodes' pools may take {sum(held):.0%} of their host's free memory, which leaves too little "
            "for another; start with --kv-tokens, or a lower --kv-memory-fraction."
        )
    return share
