"""Turns orders into sequences. One with a grammar is prepared on another thread, so no stream waits for it."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache, partial

from llguidance import LLTokenizer

from common.grammars import GrammarError, compile_grammar
from common.messages import Attempt, Continue, Drop, Failed
from model_engine.sequence import Sequence
from node_runtime.role import Role

_THREADS = 8  # so that a slow grammar does not hold up the quick ones
_CACHED_GRAMMARS = 32


@dataclass
class _Preparation:
    order: Continue
    sequence: Future[Sequence]
    drops: list[Drop] = field(default_factory=list)


class Intake:
    """Every public method runs on the step loop's thread."""

    def __init__(self, role: Role, vocabulary: LLTokenizer | None, fail: Callable[[Failed], None]) -> None:
        self._role = role
        self._fail = fail
        self._compile = lru_cache(_CACHED_GRAMMARS)(partial(compile_grammar, vocabulary=vocabulary))
        self._threads = ThreadPoolExecutor(_THREADS, "grammar")
        self.pending: dict[Attempt, _Preparation] = {}

    def accept(self, order: Continue) -> None:
        now = self._role.workplace.clock()
        if (grammar := order.sampling.grammar) is None:
            self._role.accept(order, Sequence.of(order, now=now))
            return
        sequence = self._threads.submit(lambda: Sequence.of(order, self._compile(grammar), now))
        self.pending[order.attempt] = _Preparation(order, sequence)
        sequence.add_done_callback(lambda _: self._role.workplace.inbox.post(partial(self._finish, order.attempt)))

    def drop(self, drop: Drop) -> None:
        if preparation := self.pending.get(drop.attempt):
            preparation.drops.append(drop)
        else:
            self._role.drop(drop)

    def abort(self, attempt: Attempt) -> None:
        if preparation := self.pending.pop(attempt, None):
            preparation.sequence.cancel()
        self._role.abort(attempt)

    def _finish(self, attempt: Attempt) -> None:
        if (preparation := self.pending.pop(attempt, None)) is None:
            return
        try:
            self._role.accept(preparation.order, preparation.sequence.result())
        except GrammarError as error:
            self._fail(Failed(attempt, str(error), culprit="grammar"))
        for drop in preparation.drops:
            self._role.drop(drop)
