"""Keeps Python's cycle collector from walking, over and over, all that a process imports."""

import gc

# A step of a thousand streams has several thousand objects alive at once, which reference counting soon frees.
_THRESHOLDS = 30_000, 2, 2


def collect_rarely() -> None:
    """Call this as a process starts. Otherwise the collector takes a fifth of the start-up time."""
    gc.set_threshold(100_000)


def freeze_after_startup() -> None:
    """Call this once a process has started. It freezes what exists, so that full collections do not stall streams."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(*_THRESHOLDS)
