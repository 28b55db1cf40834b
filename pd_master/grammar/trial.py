"""A program that compiles the grammar on its standard input, and is ended by a signal if that goes wrong.

A long chain of references overflows llguidance's stack, and some schemas take it minutes. Neither can be
caught inside a process, so each new grammar is first tried here, with less stack than a node has.
"""

import resource
import sys
import threading
from contextlib import suppress

from llguidance import LLMatcher

CPU_LIMIT_S = 3
_STACK_BYTES = 2 << 20
_MEMORY_BYTES = 2 << 30


def limit(kind: int, amount: int) -> None:
    with suppress(ValueError):  # the limit is lower already, or this system has none
        resource.setrlimit(kind, (amount, amount))


def main() -> None:
    limit(resource.RLIMIT_CORE, 0)
    limit(resource.RLIMIT_CPU, CPU_LIMIT_S)
    limit(resource.RLIMIT_DATA, _MEMORY_BYTES)
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=LLMatcher.validate_grammar, args=[sys.stdin.buffer.read().decode()]).start()


if __name__ == "__main__":
    main()
