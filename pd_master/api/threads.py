"""The threads that parse and tokenize requests. Bodies of each size have their own, so none waits for a larger one."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")

_SMALL_BYTES, _MEDIUM_BYTES = 32 << 10, 1 << 20
_CORES = os.cpu_count() or 1
# Tokenizing takes about a hundred bytes for each character, so these also bound the memory.
_FOR_MEDIUM = ThreadPoolExecutor(min(max(1, _CORES // 2), 8), "medium-bodies")
_FOR_LARGE = ThreadPoolExecutor(min(max(1, _CORES // 8), 4), "large-bodies")


async def in_thread(body_bytes: int, work: Callable[..., Result], *arguments: object) -> Result:
    executor = None if body_bytes <= _SMALL_BYTES else _FOR_MEDIUM if body_bytes <= _MEDIUM_BYTES else _FOR_LARGE
    return await asyncio.get_running_loop().run_in_executor(executor, work, *arguments)
