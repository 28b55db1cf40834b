"""Refuses a grammar that no node could follow, before any node or client sees a byte of the answer."""

import asyncio
import hashlib
import subprocess
import sys
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLTokenizer

from common.grammars import GrammarError, compile_grammar
from pd_master.errors import RequestError, unenforceable
from pd_master.grammar import trial

_THREADS = 4
_MAX_PENDING = 256
_REMEMBERED = 4096


class GrammarChecker:
    def __init__(self, vocabulary: LLTokenizer | None) -> None:
        self._vocabulary = vocabulary
        self._threads = ThreadPoolExecutor(_THREADS, "grammar")  # its own, so that no prompt waits behind a grammar
        self._pending: dict[bytes, asyncio.Future[str | None]] = {}
        self._objections: OrderedDict[bytes, str | None] = OrderedDict()  # least recently used first

    async def check(self, grammar: str, field: str) -> None:
        key = hashlib.sha256(grammar.encode()).digest()
        if key not in self._objections:
            self._objections[key] = await asyncio.shield(self._verdict(key, grammar))
        self._objections.move_to_end(key)
        if len(self._objections) > _REMEMBERED:
            self._objections.popitem(last=False)
        if objection := self._objections[key]:
            raise unenforceable(field, objection)

    def _verdict(self, key: bytes, grammar: str) -> asyncio.Future[str | None]:
        """Requests that bring one grammar together share one check."""
        if key not in self._pending:
            if len(self._pending) >= _MAX_PENDING:
                raise RequestError(429, "queue_full", "Too many new grammars are being checked; try again shortly.")
            self._pending[key] = asyncio.wrap_future(self._threads.submit(self._objection_to, grammar))
            self._pending[key].add_done_callback(lambda _: self._pending.pop(key))
        return self._pending[key]

    def _objection_to(self, grammar: str) -> str | None:
        command = [sys.executable, "-P", "-m", trial.__name__]
        outcome = subprocess.run(command, input=grammar.encode(), capture_output=True)
        if outcome.returncode < 0:
            return f"it is too deep, or too large to compile within {trial.CPU_LIMIT_S} s"
        if outcome.returncode > 0:
            raise RuntimeError(f"a grammar's trial could not run: {outcome.stderr[-500:]!r}")
        try:
            compile_grammar(grammar, self._vocabulary)
        except GrammarError as error:
            return str(error)
        return None
