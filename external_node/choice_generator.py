"""Generates the tokens of one choice, with as many upstream requests as that takes.

An engine cannot be told where in a grammar the output stands, so the node tracks the grammar itself, and `min_tokens`
with it. The engine samples freely for as long as its tokens are allowed. A token that is not allowed ends the request,
and that position is sampled again under the mask, which gives the distribution that masking from the start would have.
So any engine enforces any of Baton's grammars, and can continue one after a failover.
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

from baton_common.protocol.messages import ChoiceTokens, GenerateCommand
from baton_common.protocol.prefix_hash import PageHashes
from external_node.adapters.interface import ExternalEngineAdapter
from external_node.engine_client import ExternalEngineError
from external_node.upstream_request import ExternalPrefillStart, ExternalRequest, ExternalToken
from model_engine.sampling.logits_processors import GrammarMask, LogitsEdits

_MAX_ALLOWED_IDS = 1024  # a mask that allows at most this many tokens is sent as a list
_MAX_BANNED_IDS = 8  # under a wider mask, rejected tokens are banned one by one, up to this many


class ExternalChoiceRunner:
    def __init__(
        self, command: GenerateCommand, choice: ChoiceTokens, matcher: LLMatcher | None, vocab_size: int
    ) -> None:
        """With a grammar this is slow, since the matcher must consume the output tokens so far."""
        self.command = command
        self.number = choice.number
        self.output_ids = list(choice.token_ids)
        self._hashes = PageHashes(command.cache_salt)
        self._vocab_size = vocab_size
        self._grammar = GrammarMask(matcher.deep_copy(), self.output_ids) if matcher else None
        self._rejected_ids: list[int] = []  # sampled for the next position, but not allowed there
        self._is_stepping = False  # whether each request asks for a single token, under the mask

    def __len__(self) -> int:
        return len(self.command.prompt) + len(self.output_ids)

    def page_hashes(self, page_size: int) -> list[str]:
        return self._hashes.of(self.command.prompt + tuple(self.output_ids), page_size)

    @property
    def is_done(self) -> bool:
        has_stopped = bool(self.output_ids) and self.output_ids[-1] in self.command.stop_ids
        return has_stopped or len(self) >= self.command.max_length

    async def generate(
        self, adapter: ExternalEngineAdapter, slot: int
    ) -> AsyncGenerator[ExternalPrefillStart | ExternalToken]:
        """Each token is appended to `output_ids` before it is yielded."""
        mask = await self._next_mask()
        while not self.is_done:
            request, has_token = self._next_request(mask, adapter.max_allowed_ids, slot), False
            async with aclosing(adapter.generate(request)) as items:
                async for item in items:
                    if isinstance(item, ExternalPrefillStart):
                        yield item
                        continue
                    has_token = True
                    if not self._accept(item.token_id, mask, request):
                        break
                    yield item
                    if self.is_done:
                        return
                    mask = await self._next_mask()
            if not has_token:
                raise ExternalEngineError("the engine ended a request without returning a token")

    def _accept(self, token_id: int, mask: NDArray[np.bool_] | None, request: ExternalRequest) -> bool:
        if not 0 <= token_id < self._vocab_size:
            raise ExternalEngineError("the engine's token is outside the model's vocabulary")
        if mask is None or mask[token_id]:
            self.output_ids.append(token_id)
            self._rejected_ids.clear()
            return True
        if request.allowed_ids:
            raise ExternalEngineError("the engine returned a token that the request did not allow")
        self._rejected_ids.append(token_id)
        return False

    def _next_request(self, mask: NDArray[np.bool_] | None, max_allowed_ids: int, slot: int) -> ExternalRequest:
        command, output = self.command, tuple(self.output_ids)
        seed_input = struct.pack("<QQQQ", command.sampling.seed, self.number, len(self), len(self._rejected_ids))
        sampling = replace(command.sampling, seed=xxhash.xxh3_64_intdigest(seed_input) >> 33)
        left = command.max_length - len(self)
        request = ExternalRequest(command.prompt, output, left, sampling, command.stop_ids, command.cache_salt, slot)
        if mask is None:
            return request
        allowed_ids = np.flatnonzero(mask)
        is_narrow = len(allowed_ids) <= min(_MAX_ALLOWED_IDS, self._vocab_size // 2)
        # After a narrow mask has rejected a token, the next narrow mask is likely to reject one too.
        self._is_stepping = bool(self._rejected_ids) or (self._is_stepping and is_narrow)
        if not self._is_stepping:
            return request
        if len(allowed_ids) <= _MAX_ALLOWED_IDS or len(self._rejected_ids) > _MAX_BANNED_IDS:
            return replace(request, max_tokens=1, allowed_ids=allowed_ids[:max_allowed_ids].tolist())
        return replace(request, max_tokens=1, banned_ids=tuple(self._rejected_ids))

    async def _next_mask(self) -> NDArray[np.bool_] | None:
        """Which tokens are allowed at the next position. None allows every token."""
        is_early = len(self.output_ids) < self.command.sampling.min_tokens

        def compute() -> NDArray[np.bool_]:
            allowed = self._grammar.allowed_after(self.output_ids) if self._grammar else b""
            stop_ids = np.array([*self.command.stop_ids] * is_early, np.int64)
            LogitsEdits(allowed=allowed, stop_ids=stop_ids).apply(logits := np.zeros(self._vocab_size, np.float32))
            return np.isfinite(logits)

        return await asyncio.to_thread(compute) if self._grammar or is_early else None
