"""Refuses a grammar that no node could follow, before any node or client sees a byte of the answer."""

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
from pd_master.grammar import trial
from pd_master.grammar.trial import GrammarVerdict

_THREADS = 4
_MAX_PENDING = 256
_REMEMBERED = 256


class GrammarChecker:
    def __init__(self, vocabulary: LLTokenizer | None) -> None:
        self._vocabulary = vocabulary
        self._threads = ThreadPoolExecutor(_THREADS, "grammar")  # its own, so that no prompt waits behind a grammar
        self._pending: dict[bytes, asyncio.Future[GrammarVerdict]] = {}
        self._verdicts: OrderedDict[bytes, GrammarVerdict] = OrderedDict()  # least recently used first

    async def checked(self, grammar: str, field: str) -> str:
        """The grammar as the nodes take it."""
        key = hashlib.sha256(grammar.encode()).digest()
        if key not in self._verdicts:
            self._verdicts[key] = await asyncio.shield(self._start(key, grammar))
        self._verdicts.move_to_end(key)
        if len(self._verdicts) > _REMEMBERED:
            self._verdicts.popitem(last=False)
        objection, translation = self._verdicts[key]
        if objection is not None:
            raise unenforceable(field, objection)
        return translation or grammar

    def _start(self, key: bytes, grammar: str) -> asyncio.Future[GrammarVerdict]:
        """Requests that bring one grammar together share one check."""
        if key not in self._pending:
            if len(self._pending) >= _MAX_PENDING:
                raise RequestError(429, "queue_full", "Too many new grammars are being checked; try again shortly.")
            self._pending[key] = asyncio.wrap_future(self._threads.submit(self._check, grammar))
            self._pending[key].add_done_callback(lambda _: self._pending.pop(key))
        return self._pending[key]

    def _check(self, grammar: str) -> GrammarVerdict:
        command = [sys.executable, "-P", "-m", trial.__name__]
        outcome = subprocess.run(command, input=grammar.encode(), capture_output=True)
        if outcome.returncode < 0:
            return GrammarVerdict(f"it is too deep, or too large to compile within {trial.CPU_LIMIT_S} s")
        if not outcome.stdout:
            raise RuntimeError(f"a grammar's trial could not run: {outcome.stderr[-500:]!r}")
        verdict = GrammarVerdict(*json.loads(outcome.stdout))
        if verdict.objection is None:
            try:
                compile_grammar(verdict.translation or grammar, self._vocabulary)
            except GrammarError as error:
                return GrammarVerdict(str(error))
        return verdict
