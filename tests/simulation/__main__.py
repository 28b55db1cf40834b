"""`python -m tests.simulation FIRST_SEED SEEDS`, on every core."""

import logging
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from baton_common.system import gc_tuning
from tests.simulation.world import simulate

logging.disable(logging.WARNING)  # such as those of a disk that hangs
if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    gc_tuning.freeze_after_startup()
    with ProcessPoolExecutor() as processes:
        tally = sum(processes.map(simulate, range(first, first + count), chunksize=50), Counter())
    print(f"{count} seeds passed, with {dict(sorted(tally.items()))}")
