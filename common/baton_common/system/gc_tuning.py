"""Keeps Python's cycle collector from walking, over and over, all that a process imports."""

import gc

# A step of a thousand streams has several thousand objects alive at once, which are no garbage and soon go unaided.
_THRESHOLDS = 30_000, 2, 2


def collect_rarely() -> None:
    """For a start, a fifth of which would go to the collector."""
    gc.set_threshold(100_000)


def settle() -> None:
    """For the end of a start. Without it, every stream would wait during each full collection."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(*_THRESHOLDS)
