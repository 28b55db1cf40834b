"""How much of a host's free memory each KV pool gets."""

from collections.abc import Sequence

from baton.launcher.replicas import NoCapacity
from baton_common.settings import NodeSettings

_LEAST_PART = 0.05  # of a fair share


def kv_share(settings: NodeSettings, held: Sequence[float], arriving: int, pools: int) -> float:
    """For each of the arriving pools, on a host that is to have `pools`, and whose running ones hold those shares.

    A pool never shrinks, and looks free until it is used. So a late one goes beyond --kv-memory-fraction, but always
    leaves some memory, and all together never take more than there is.
    """
    fraction = settings.kv_memory_fraction
    fair = fraction / pools
    if settings.kv_tokens is not None:
        return fair
    share = min(fair, max((fraction - sum(held)) / arriving, (1 - sum(held)) / (arriving + 1)))
    if share < _LEAST_PART * fair:
        raise NoCapacity(
            f"The running nodes' pools may take {sum(held):.0%} of their host's free memory, which leaves too little "
            "for another; start with --kv-tokens, or a lower --kv-memory-fraction."
        )
    return share
