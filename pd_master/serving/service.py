"""Runs a generation request on the cluster, and gives its output as one stream of deltas."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from baton_common.protocol.messages import PooledVectors, SampledToken
from pd_master.errors import shutting_down
from pd_master.grammar.checker import GrammarValidator
from pd_master.observability.monitor import RequestStatsRecorder
from pd_master.observability.request_trace import RequestTrace
from pd_master.scheduling.token_log import TokenLog
from pd_master.serving.async_dispatcher import AsyncDispatcher
from pd_master.serving.capabilities import check_backend_options, require_capabilities, require_nodes
from pd_master.serving.input_processor import InputProcessor
from pd_master.serving.output_processor import OutputProcessor, create_output_processors
from pd_master.serving.request import Delta, DeltaBatches, GenerationRequest, by_choice
from pd_master.serving.tenants import Tenant
from pd_master.serving.token_stream import TokenStream

_REPLAYED_PER_BATCH = 32


class InFlightRequests:
    """Counts the running requests, so that a shutdown can refuse new ones and wait for the rest."""

    def __init__(self) -> None:
        self.count = 0
        self._closed = False
        self._drained = asyncio.Event()

    def require_open(self) -> None:
        if self._closed:
            raise shutting_down()

    @contextmanager
    def track(self) -> Iterator[None]:
        self.require_open()
        self.count += 1
        try:
            yield
        finally:
            self.count -= 1
            if self._closed and not self.count:
                self._drained.set()

    async def close(self) -> None:
        """Returns when the last request has ended."""
        self._closed = True
        if self.count:
            await self._drained.wait()


class _PreparedOutput(NamedTuple):
    processors: dict[TokenLog, OutputProcessor]
    echoed: list[Delta]
    replayed: list[Delta]


class GenerationService:
    """Joins the input processor, the dispatcher and the output processors, as vLLM's `AsyncLLM` does."""

    def __init__(
        self,
        processor: InputProcessor,
        dispatcher: AsyncDispatcher,
        monitor: RequestStatsRecorder,
        allowed_options: str | None,
    ) -> None:
        self.require_queue_space = dispatcher.require_queue_space
        self._processor = processor
        self._dispatcher = dispatcher
        self._monitor = monitor
        self._allowed_options = {name.strip() for name in (allowed_options or "").split(",")} - {""}
        self._grammars = GrammarValidator(processor.tokenizer.vocabulary)

    @asynccontextmanager
    async def generate(
        self, request: GenerationRequest, tenant: Tenant, trace: RequestTrace
    ) -> AsyncIterator[DeltaBatches]:
        """Entering the block submits the request or raises. Leaving it stops whatever work remains on the nodes."""
        check_backend_options(request.sampling.backend_options, self._allowed_options)
        if (grammar := request.sampling.grammar) is not None:
            request = request.with_grammar(await self._grammars.check(grammar, request.field_names.grammar))
        context_tokens = self._processor.context_tokens
        logs = await asyncio.to_thread(self._processor.create_logs, request, context_tokens, tenant, trace.session_id)
        prepared = await asyncio.to_thread(self._prepare_output, request, logs) if request.held_outputs else None
        require_nodes(self._dispatcher.registry)
        require_capabilities(request, [node.info for node in self._dispatcher.registry])
        tenant.require_tokens()  # again, since others of a burst were charged meanwhile
        with self._dispatcher.generating([log for log in logs if not log.complete]) as stream:
            trace.generations = list(stream.generations.values())
            trace.prompt_tokens = sum(len(log.prompt) for log in logs)
            tenant.charge(trace.prompt_tokens)
            batches = self._deltas(request, logs, prepared, stream, trace)
            yield _keep_best(batches, request) if request.best_of > request.n else batches

    def _prepare_output(self, request: GenerationRequest, logs: list[TokenLog]) -> _PreparedOutput:
        processors = create_output_processors(request, logs, self._processor.tokenizer)
        echoed = [delta for processor in processors.values() for delta in processor.echo()]
        replayed = [delta for processor in processors.values() for delta in processor.replay(request.held_outputs)]
        return _PreparedOutput(processors, echoed, replayed)

    async def _deltas(
        self,
        request: GenerationRequest,
        logs: list[TokenLog],
        prepared: _PreparedOutput | None,
        stream: TokenStream,
        trace: RequestTrace,
    ) -> DeltaBatches:
        """Only a resumed request is prepared before its dispatch. For any other, the nodes need not wait for that."""
        processors, deltas, replayed = prepared or await asyncio.to_thread(self._prepare_output, request, logs)
        trace.completion_tokens += len(replayed)
        unfinished, replayed_at = request.choices, 0
        while True:
            if deltas:
                yield deltas
            for delta in deltas:
                if delta.finish_reason and not (unfinished := unfinished - 1):
                    trace.outcome = "length" if delta.finish_reason == "length" else "stop"
                    return
            if deltas := replayed[replayed_at : replayed_at + _REPLAYED_PER_BATCH]:
                replayed_at += len(deltas)
                await asyncio.sleep(0)
                continue
            for log, item, node_id, at in await stream.take():
                assert not isinstance(item, PooledVectors)
                deltas += (added := processors[log].add(item, node_id))
                if isinstance(item, SampledToken) and added:
                    self._monitor.add_token(trace, added[0].index, at, from_draft=item.from_draft)
                    if added[0].finish_reason:
                        self._dispatcher.close_choice(stream.generations[log], item.choice)


async def _keep_best(batches: DeltaBatches, request: GenerationRequest) -> DeltaBatches:
    """Waits for all of each prompt's `best_of` candidates, and yields the `n` with the highest mean logprob."""
    candidates = by_choice([delta async for batch in batches for delta in batch])
    for prompt in range(len(request.prompts)):
        own = candidates[prompt * request.best_of : (prompt + 1) * request.best_of]
        for index, deltas in enumerate(sorted(own, key=_mean_logprob, reverse=True)[: request.n], prompt * request.n):
            yield [replace(delta, index=index) for delta in deltas]


def _mean_logprob(deltas: list[Delta]) -> float:
    sampled = [token for delta in deltas if delta.token_ids for token in delta.logprobs]
    return fmean([token.logprobs.logprob for token in sampled if token.logprobs] or [0])
