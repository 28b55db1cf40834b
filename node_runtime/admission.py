"""Turns orders into sequences. One with a grammar is prepared on another thread, so no stream waits for it."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache, partial

from llguidance import LLTokenizer

from baton_common.grammars import GrammarError, compile_grammar
from baton_common.protocol.messages import Attempt, AttemptFailed, DropChoice, Generate
from model_engine.scheduling.sequence import Sequence
from node_runtime.role import Role

_THREADS = 8  # so that a slow grammar does not hold up the quick ones
_CACHED_GRAMMARS = 32


@dataclass
class _PendingRequest:
    command: Generate
    sequence: Future[Sequence]
    drops: list[DropChoice] = field(default_factory=list)


class RequestAdmission:
    """Every public method runs on the step loop's thread."""

    def __init__(self, role: Role, vocabulary: LLTokenizer | None, fail: Callable[[AttemptFailed], None]) -> None:
        self._role = role
        self._fail = fail
        self._compile = lru_cache(_CACHED_GRAMMARS)(partial(compile_grammar, vocabulary=vocabulary))
        self._threads = ThreadPoolExecutor(_THREADS, "grammar")
        self.pending: dict[Attempt, _PendingRequest] = {}

    def accept(self, command: Generate) -> None:
        now = self._role.workplace.clock()
        if (grammar := command.sampling.grammar) is None:
            self._role.accept(command, Sequence.of(command, now=now))
            return
        sequence = self._threads.submit(lambda: Sequence.of(command, self._compile(grammar), now))
        self.pending[command.attempt] = _PendingRequest(command, sequence)
        sequence.add_done_callback(lambda _: self._role.workplace.inbox.post(partial(self._finish, command.attempt)))

    def drop(self, drop: DropChoice) -> None:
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
            self._role.accept(preparation.command, preparation.sequence.result())
        except GrammarError as error:
            self._fail(AttemptFailed(attempt, str(error), culprit="grammar"))
        for drop in preparation.drops:
            self._role.drop(drop)
