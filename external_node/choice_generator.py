"""Continues one choice of a token log, in as many legs as that takes.

An engine cannot be told where in a grammar an answer stands, so the node follows the grammar itself, and `min_tokens`
with it. The engine writes freely for as long as its tokens are allowed. One that is not ends the leg, and is drawn
again by itself under the mask, which gives the distribution that masking from the start would have. So any engine
enforces any grammar of Baton's, and goes on with one after a failover.
"""

import asyncio
import struct
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

import numpy as np
import xxhash
from llguidance import LLMatcher
from numpy.typing import NDArray

from baton_common.protocol.messages import ChoiceTokens, Generate
from baton_common.protocol.prefix_hash import PageHashes
from external_node.adapters.interface import EngineAdapter
from external_node.engine_client import EngineError
from external_node.upstream_request import UpstreamRequest, UpstreamStarted, UpstreamToken
from model_engine.sampling.logits_processors import GrammarMask, LogitsProcessor, MinTokens

_FEW_TOKENS = 1024  # a mask that allows no more is sent whole
_MOST_BANS = 8  # under a wider one, the misses are banned one by one, up to this many


class ChoiceGenerator:
    def __init__(self, order: Generate, choice: ChoiceTokens, matcher: LLMatcher | None, vocab_size: int) -> None:
        """Slow with a grammar, which it must follow through the answer so far."""
        self.order = order
        self.number = choice.number
        self.answer = list(choice.token_ids)
        self._hashes = PageHashes(order.cache_salt)
        self._vocab_size = vocab_size
        self._grammar = [GrammarMask(matcher.deep_copy(), self.answer)] if matcher else []
        self._misses: list[int] = []  # at the next position
        self._is_stepping = False

    def __len__(self) -> int:
        return len(self.order.prompt) + len(self.answer)

    def page_hashes(self, page_size: int) -> list[str]:
        return self._hashes.of(self.order.prompt + tuple(self.answer), page_size)

    @property
    def is_done(self) -> bool:
        return len(self) >= self.order.max_length or (bool(self.answer) and self.answer[-1] in self.order.stop_ids)

    async def write(self, adapter: EngineAdapter, seat: int) -> AsyncGenerator[UpstreamStarted | UpstreamToken]:
        """Each token is in the answer by the time that it is yielded."""
        allowed = await self._allowed()
        while not self.is_done:
            leg, has_drawn = self._leg(allowed, adapter.most_listed, seat), False
            async with aclosing(adapter.draws(leg)) as items:
                async for item in items:
                    if isinstance(item, UpstreamStarted):
                        yield item
                        continue
                    has_drawn = True
                    if not self._take(item.token_id, allowed, leg):
                        break
                    yield item
                    if self.is_done:
                        return
                    allowed = await self._allowed()
            if not has_drawn:
                raise EngineError("the engine ended without a token")

    def _take(self, token_id: int, allowed: NDArray[np.bool_] | None, leg: UpstreamRequest) -> bool:
        if not 0 <= token_id < self._vocab_size:
            raise EngineError("the engine's token is outside the model's vocabulary")
        if allowed is None or allowed[token_id]:
            self.answer.append(token_id)
            self._misses.clear()
            return True
        if leg.only:
            raise EngineError("the engine does not keep to the tokens that it is allowed")
        self._misses.append(token_id)
        return False

    def _leg(self, allowed: NDArray[np.bool_] | None, most_listed: int, seat: int) -> UpstreamRequest:
        order = self.order
        place = struct.pack("<QQQQ", order.sampling.seed, self.number, len(self), len(self._misses))
        sampling = replace(order.sampling, seed=xxhash.xxh3_64_intdigest(place) >> 33)
        count = order.max_length - len(self)
        leg = UpstreamRequest(order.prompt, tuple(self.answer), count, sampling, order.stop_ids, order.cache_salt, seat)
        if allowed is None:
            return leg
        only = np.flatnonzero(allowed)
        is_narrow = len(only) <= min(_FEW_TOKENS, self._vocab_size // 2)
        # A model that has missed a narrow place is likely to miss the next.
        self._is_stepping = bool(self._misses) or (self._is_stepping and is_narrow)
        if not self._is_stepping:
            return leg
        if len(only) <= _FEW_TOKENS or len(self._misses) > _MOST_BANS:
            return replace(leg, count=1, only=only[:most_listed].tolist())
        return replace(leg, count=1, banned=tuple(self._misses))

    async def _allowed(self) -> NDArray[np.bool_] | None:
        """At the next position. None allows every token."""
        rules: list[LogitsProcessor] = [*self._grammar]
        if len(self.answer) < self.order.sampling.min_tokens:
            rules.append(MinTokens(self.order.sampling.min_tokens, self.order.stop_ids))

        def mask() -> NDArray[np.bool_]:
            logits = np.zeros(self._vocab_size, np.float32)
            for rule in rules:
                rule(logits, self.answer)
            return np.isfinite(logits)

        return await asyncio.to_thread(mask) if rules else None
