"""Turns `GenerateCommand` commands into scheduled sequences, and takes them out again when they are aborted."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache, partial

from llguidance import LLTokenizer

from baton_common.grammars import GrammarError, compile_grammar
from baton_common.protocol.messages import Attempt, AttemptFailed, DropChoiceCommand, GenerateCommand
from model_engine.engine import Engine
from model_engine.scheduling.scheduler import Scheduler
from model_engine.scheduling.sequence import Sequence
from node_runtime.hooks.base import StepLoopHook
from node_runtime.inbox import Post

_THREADS = 8  # so that a slow grammar does not hold up the quick ones
_CACHED_GRAMMARS = 32


def problem_with(request: GenerateCommand, engine: Engine) -> str | None:
    """Says why the engine cannot run a request. The master checks too, but the kernels check no bounds at all."""
    outputs = [choice.token_ids for choice in request.choices]
    length = len(request.prompt) + max(map(len, outputs))
    needed = request.max_length if request.handoff is None else length + 1
    only_logprobs = length == needed == len(request.prompt) and request.logprobs_from is not None
    if not (request.prompt and (length < needed or only_logprobs)):
        return "the prompt is empty, or the request leaves no token to generate"
    if needed > engine.max_tokens:
        return f"the request needs {needed} tokens and this node holds {engine.max_tokens}; raise its --kv-tokens"
    starts = [start for item in request.media_items for start in item.starts]
    if starts and (starts != sorted(starts) or request.media_items[-1].end > len(request.prompt)):
        return "the placeholders lie outside the prompt"
    if any(item.bidirectional and item.input_tokens > engine.bidirectional_tokens for item in request.media_items):
        return "an image has more tokens than the model computes at once"
    if request.adapter > engine.adapters:
        return "the node has no such adapter"
    biased = [token_id for token_id, _ in request.sampling.logit_bias]
    for token_ids in (request.prompt, *outputs, request.stop_ids, biased):
        if token_ids and not 0 <= min(token_ids) <= max(token_ids) < engine.vocab_size:
            return "a token id is outside the model's vocabulary"
    return None


@dataclass
class _CompilingRequest:
    request: GenerateCommand
    sequence: Future[Sequence]
    drops: list[DropChoiceCommand] = field(default_factory=list)


class NodeRequestAdmission:
    """Grammars are compiled on other threads, so that no stream waits for them. All else runs on the step loop's."""

    def __init__(
        self,
        scheduler: Scheduler,
        hooks: list[StepLoopHook],
        vocabulary: LLTokenizer | None,
        post: Post,
        fail: Callable[[AttemptFailed], None],
    ) -> None:
        self._scheduler, self._hooks, self._post, self._fail = scheduler, hooks, post, fail
        self._compile = lru_cache(_CACHED_GRAMMARS)(partial(compile_grammar, vocabulary=vocabulary))
        self._threads = ThreadPoolExecutor(_THREADS, "grammar")
        self.compiling: dict[Attempt, _CompilingRequest] = {}

    def attempts(self) -> set[Attempt]:
        """Every attempt for which the node holds anything."""
        return set(self._scheduler.sequences).union(self.compiling, *(hook.transfers for hook in self._hooks))

    def submit(self, request: GenerateCommand, now: float) -> None:
        if (grammar := request.sampling.grammar) is None:
            self._admit(request, Sequence.of(request, now=now))
            return
        sequence = self._threads.submit(lambda: Sequence.of(request, self._compile(grammar), now))
        self.compiling[request.attempt] = _CompilingRequest(request, sequence)
        sequence.add_done_callback(lambda _: self._post(partial(self._on_compiled, request.attempt)))

    def drop(self, drop: DropChoiceCommand) -> None:
        if pending := self.compiling.get(drop.attempt):
            pending.drops.append(drop)
        elif sequence := self._scheduler.sequences.get(drop.attempt, {}).get(drop.choice):
            sequence.end_at_next_token()

    def abort(self, attempt: Attempt) -> None:
        if pending := self.compiling.pop(attempt, None):
            pending.sequence.cancel()
        for hook in self._hooks:
            hook.abort(attempt)
        self._scheduler.remove(attempt)

    def _admit(self, request: GenerateCommand, sequence: Sequence) -> None:
        sequence.choose_rope(self._scheduler.short_context)
        if not any(hook.on_request(request, sequence) for hook in self._hooks):
            self._scheduler.add(sequence)

    def _on_compiled(self, attempt: Attempt) -> None:
        if (pending := self.compiling.pop(attempt, None)) is None:
            return
        try:
            self._admit(pending.request, pending.sequence.result())
        except GrammarError as error:
            self._fail(AttemptFailed(attempt, str(error), cause="grammar"))
        for drop in pending.drops:
            self.drop(drop)
