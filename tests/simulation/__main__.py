"""`python -m tests.simulation FIRST_SEED SEEDS`, on every core."""

import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tests.simulation.world import simulate

if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    with ProcessPoolExecutor() as processes:
        tally = sum(processes.map(simulate, range(first, first + count), chunksize=50), Counter())
    print(f"{count} seeds passed, with {dict(sorted(tally.items()))}")
