"""One attempt on this node: its choices, each a task that waits for a seat and then has the engine write."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass

from llguidance import LLMatcher

from common.grammars import GrammarError
from common.messages import Continue, Event, Failed, PromptScores, Started, Token
from external_node.connection import Crowded, EngineError, Refused
from external_node.engine import MISREADINGS, Engine
from external_node.leg import Begun
from external_node.recall import Recall
from external_node.seats import Seats, Turn
from external_node.writer import Writer

_SCORES_PER_EVENT = 512
_MOST_CROWDINGS = 8  # without a token between


@dataclass
class Workshop:
    """What all jobs work with, and their totals."""

    engine: Engine
    seats: Seats
    recall: Recall
    vocab_size: int
    compile: Callable[[str], LLMatcher]
    tell: Callable[[Event], None]
    tokens_read: int = 0
    tokens_written: int = 0
    preemptions: int = 0


class Job:
    def __init__(self, order: Continue, number: int, shop: Workshop) -> None:
        self.open = {choice.number for choice in order.choices}
        self._order, self._shop = order, shop
        self._turn = Turn(order.urgency.priority, number)
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._has_started = False

    def drop(self, choice: int) -> None:
        self.open.discard(choice)
        if task := self._tasks.get(choice):
            task.cancel()

    async def run(self) -> None:
        """Raises `Lost` if the engine is at fault, and not the request."""
        attempt, shop = self._order.attempt, self._shop
        try:
            await self._work()
        except GrammarError as error:
            shop.tell(Failed(attempt, str(error), "grammar"))
        except Refused as error:
            shop.tell(Failed(attempt, str(error), "request"))
        except (EngineError, *MISREADINGS) as error:
            await shop.engine.check_health()  # one that is dying fails its requests first
            reason = str(error) if isinstance(error, EngineError) else f"the engine's answer is amiss ({error!r:.200})"
            shop.tell(Failed(attempt, reason))

    async def _work(self) -> None:
        writers = self._writers() if self._order.sampling.grammar is None else await asyncio.to_thread(self._writers)
        if self._order.score_from is not None:
            async with self._shop.seats.taken(writers[0], self._turn):
                await self._score(self._order.score_from)
        try:
            async with asyncio.TaskGroup() as tasks:
                self._tasks = {
                    each.number: tasks.create_task(self._see_to(each)) for each in writers if each.number in self.open
                }
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    def _writers(self) -> list[Writer]:
        order, grammar = self._order, self._order.sampling.grammar
        matcher = None if grammar is None else self._shop.compile(grammar)
        return [Writer(order, choice, matcher, self._shop.vocab_size) for choice in order.choices]

    async def _score(self, start: int) -> None:
        order, shop = self._order, self._shop
        scores = await shop.engine.adapter.prompt_scores(
            order.prompt, order.sampling.top_logprobs or 0, order.cache_salt
        )
        self._start(0)
        shop.tokens_read += len(order.prompt)
        for position in range(start, len(order.prompt), _SCORES_PER_EVENT):
            shop.tell(PromptScores(order.attempt, position, tuple(scores[position - 1 :][:_SCORES_PER_EVENT])))

    async def _see_to(self, writer: Writer) -> None:
        crowdings = 0
        while not writer.is_done:
            length = len(writer)
            with suppress(Crowded):
                async with self._shop.seats.taken(writer, self._turn) as seat:
                    await self._write(writer, seat)
                break
            self._shop.preemptions += 1
            if kv_tokens := self._shop.engine.traits.least_kv_tokens:
                self._shop.seats.limit_to(kv_tokens)
            if (crowdings := crowdings + 1 if len(writer) == length else 0) == _MOST_CROWDINGS:
                raise EngineError("the engine's KV has no room for it")
        self.open.discard(writer.number)

    async def _write(self, writer: Writer, seat: int) -> None:
        shop, length, cached_tokens = self._shop, len(writer), 0
        try:
            async with aclosing(writer.write(shop.engine.adapter, seat)) as items:
                async for item in items:
                    if isinstance(item, Begun):
                        cached_tokens = item.cached_tokens
                        self._start(cached_tokens)
                        continue
                    if len(writer) == length + 1:
                        self._start(0)
                        shop.tokens_read += max(0, length - 1 - cached_tokens)
                        shop.recall.note(writer.page_hashes(shop.seats.page_size))
                    shop.tokens_written += 1
                    shop.tell(Token(self._order.attempt, len(writer) - 1, item.token_id, writer.number, item.score))
        finally:
            if len(writer) > length:
                shop.recall.note(writer.page_hashes(shop.seats.page_size))

    def _start(self, cached_tokens: int) -> None:
        if not self._has_started:
            self._has_started = True
            self._shop.tell(Started(self._order.attempt, cached_tokens))
