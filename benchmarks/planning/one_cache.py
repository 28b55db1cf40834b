"""An ideal LRU prefix cache on a trace: `python -m benchmarks.planning.one_cache TRACE TOKENS PAGE_SIZE`.

It is the baseline for the cluster's hit rate, so it shares no code with Baton's cache.
"""

import sys
from collections import OrderedDict
from itertools import takewhile
from pathlib import Path

from baton.bench.traces import read_trace


def main(trace: str, tokens: str, page_tokens: str) -> None:
    requests, page_size, hits = read_trace(Path(trace)), int(page_tokens), 0
    cache: OrderedDict[tuple[int, int], None] = OrderedDict()
    for request in requests:
        ends = range(page_size, request.prompt_tokens + 1, page_size)
        pages = [(request.blocks[(end - 1) // request.block_tokens], end) for end in ends]
        hits += len(list(takewhile(cache.__contains__, pages[: (request.prompt_tokens - 1) // page_size])))
        for page in reversed(pages):
            cache[page] = None
            cache.move_to_end(page)
        while len(cache) * page_size > int(tokens):
            cache.popitem(last=False)
    print(f"{hits * page_size / sum(request.prompt_tokens for request in requests):.1%} of prompt tokens are cached")


if __name__ == "__main__":
    main(*sys.argv[1:])
