"""Runs an embedding or rerank request on the cluster."""

from base64 import b64decode
from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from baton_common.checkpoint.pooling import PoolingConfig
from baton_common.protocol.messages import MAX_POOLED_TEXTS, PooledVectors, PoolingText
from baton_common.protocol.sampling_params import SamplingParams
from pd_master.observability.request_trace import RequestTrace
from pd_master.scheduling.pooling_log import PoolingLog
from pd_master.scheduling.token_log import TokenLog
from pd_master.serving.async_dispatcher import AsyncDispatcher
from pd_master.serving.capabilities import require_nodes
from pd_master.serving.tenants import Tenant
from pd_master.text.pooling_tokenizer import PoolingTokenizer

_BATCH_TOKENS = 256  # a node puts several batches in a step, and several nodes can share a request


class PoolingService:
    def __init__(
        self, config: PoolingConfig, hidden_size: int, tokenizer: PoolingTokenizer, dispatcher: AsyncDispatcher
    ) -> None:
        self.config = config
        self.dimensions = config.dimensions(hidden_size)
        self.tokenizer = tokenizer
        self._dispatcher = dispatcher

    async def pool(
        self, texts: Sequence[PoolingText], context_tokens: int, priority: int, tenant: Tenant, trace: RequestTrace
    ) -> NDArray[np.float32]:
        """Returns `[texts, dimensions]`. If it is cancelled, the nodes drop what they have not yet computed."""
        logs, tokens = list[TokenLog](), 0
        for batch in _batches(texts, min(_BATCH_TOKENS, context_tokens)):
            prompt = tuple(chain.from_iterable(text.token_ids for text in batch))
            log = PoolingLog(prompt, len(prompt), SamplingParams(), texts=batch, tokens_before=tokens)
            log.priority, log.tenant = tenant.priority(priority), tenant.name
            logs.append(log)
            tokens += len(prompt)
        require_nodes(self._dispatcher.registry)
        tenant.require_tokens()  # again, since others of a burst were charged meanwhile
        results: dict[TokenLog, bytes] = {}
        with self._dispatcher.generating(logs) as stream:
            trace.generations, trace.prompt_tokens = list(stream.generations.values()), tokens
            tenant.charge(tokens)
            while len(results) < len(logs):
                for done, item, _, _ in await stream.take():
                    assert isinstance(item, PooledVectors)
                    results[done] = b64decode(item.data)
        trace.outcome = "stop"
        return np.frombuffer(b"".join(map(results.__getitem__, logs)), "<f4").reshape(len(texts), self.dimensions)


def _batches(texts: Sequence[PoolingText], max_tokens: int) -> Iterator[tuple[PoolingText, ...]]:
    """A text that is longer than `max_tokens` is a batch by itself."""
    first = tokens = 0
    for index, text in enumerate(texts):
        if index > first and (tokens + len(text.token_ids) > max_tokens or index - first == MAX_POOLED_TEXTS):
            yield tuple(texts[first:index])
            first, tokens = index, 0
        tokens += len(text.token_ids)
    yield tuple(texts[first:])
