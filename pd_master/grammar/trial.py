"""A program that compiles the grammar on its standard input, and exits with 0 if it lives through that.

A long chain of references overflows llguidance's stack, and some schemas take it minutes. Neither can be
caught inside a process, so each new grammar is first tried here, with less stack than a node has.
"""

import resource
import sys
import threading

from llguidance import LLMatcher

CPU_LIMIT_S = 3
_STACK_BYTES = 2 << 20
_MEMORY_BYTES = 2 << 30


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_LIMIT_S, CPU_LIMIT_S))
    if sys.platform == "linux":  # macOS refuses this limit
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=LLMatcher.validate_grammar, args=[sys.stdin.buffer.read().decode()]).start()


if __name__ == "__main__":
    main()
