"""Refuses a grammar that no node could enforce, before the request is dispatched or its reply has begun."""

import asyncio
import hashlib
import json
import subprocess
import sys
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLTokenizer

from baton_common.grammars import GrammarError, compile_grammar
from pd_master.errors import RequestError, unenforceable
from pd_master.grammar import sandbox
from pd_master.grammar.sandbox import GrammarCompileResult

_THREADS = 4
_MAX_PENDING = 256
_CACHE_SIZE = 256


class GrammarValidator:
    def __init__(self, vocabulary: LLTokenizer | None) -> None:
        self._vocabulary = vocabulary
        # A separate pool, so that no prompt waits behind a grammar.
        self._threads = ThreadPoolExecutor(_THREADS, "grammar")
        self._pending: dict[bytes, asyncio.Future[GrammarCompileResult]] = {}
        self._cache: OrderedDict[bytes, GrammarCompileResult] = OrderedDict()  # least recently used first

    async def check(self, grammar: str, field: str) -> str:
        """Returns the grammar as the nodes take it, with any GBNF translated, or raises a `RequestError`."""
        key = hashlib.sha256(grammar.encode()).digest()
        if key not in self._cache:
            self._cache[key] = await asyncio.shield(self._start(key, grammar))
        self._cache.move_to_end(key)
        if len(self._cache) > _CACHE_SIZE:
            self._cache.popitem(last=False)
        error, translation = self._cache[key]
        if error is not None:
            raise unenforceable(field, error)
        return translation or grammar

    def _start(self, key: bytes, grammar: str) -> asyncio.Future[GrammarCompileResult]:
        """Concurrent requests with the same grammar share one check."""
        if key not in self._pending:
            if len(self._pending) >= _MAX_PENDING:
                raise RequestError(429, "queue_full", "Too many new grammars are being checked; try again shortly.")
            self._pending[key] = asyncio.wrap_future(self._threads.submit(self._compile, grammar))
            self._pending[key].add_done_callback(lambda _: self._pending.pop(key))
        return self._pending[key]

    def _compile(self, grammar: str) -> GrammarCompileResult:
        command = [sys.executable, "-P", "-m", sandbox.__name__]
        outcome = subprocess.run(command, input=grammar.encode(), capture_output=True)
        if outcome.returncode < 0:
            return GrammarCompileResult(f"it is too deep, or too large to compile within {sandbox.CPU_LIMIT_S} s")
        if not outcome.stdout:
            raise RuntimeError(f"the process that checks grammars could not run: {outcome.stderr[-500:]!r}")
        verdict = GrammarCompileResult(*json.loads(outcome.stdout))
        if verdict.error is None:
            try:
                compile_grammar(verdict.translation or grammar, self._vocabulary)
            except GrammarError as error:
                return GrammarCompileResult(str(error))
        return verdict
