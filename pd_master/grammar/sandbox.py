"""A subprocess that compiles the grammar on its standard input, and prints a `GrammarCompileResult` as JSON.

A long chain of references overflows llguidance's stack, and some schemas and GBNF take it minutes. Neither can be
caught inside a process, so each new grammar is first compiled here, with less stack than a node has and a CPU limit.
"""

import json
import resource
import sys
import threading
from contextlib import suppress
from typing import NamedTuple

from llguidance import LLMatcher
from llguidance.gbnf_to_lark import gbnf_to_lark

CPU_LIMIT_S = 3
_STACK_BYTES = 2 << 20
_MEMORY_BYTES = 2 << 30


class GrammarCompileResult(NamedTuple):
    error: str | None = None
    translation: str | None = None  # the grammar with its GBNF as Lark, if it had any


def try_grammar(grammar: str) -> GrammarCompileResult:
    """Mistakes that llguidance itself reports are left to the master, which has the tokenizer."""
    parsed, translation = json.loads(grammar), None
    for part in parsed["grammars"]:
        if "gbnf" in part:
            try:
                part["lark_grammar"] = gbnf_to_lark(part.pop("gbnf"))
            except Exception as error:  # its parser raises many unrelated types
                return GrammarCompileResult(f"the GBNF is wrong: {error!s:.500}")
            translation = json.dumps(parsed)
    LLMatcher.validate_grammar(translation or grammar)
    return GrammarCompileResult(None, translation)


def main() -> None:
    limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_CPU: CPU_LIMIT_S, resource.RLIMIT_DATA: _MEMORY_BYTES}
    for kind, amount in limits.items():
        with suppress(ValueError):  # the limit is lower already, or this system has none
            resource.setrlimit(kind, (amount, amount))
    grammar = sys.stdin.buffer.read().decode()
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=lambda: print(json.dumps(try_grammar(grammar)))).start()


if __name__ == "__main__":
    main()
