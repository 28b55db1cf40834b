"""Answers a generation request with one stream of deltas."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from statistics import fmean

from baton_common.protocol.messages import Token
from pd_master.chat.template import ChatTemplate
from pd_master.errors import RequestError, shutting_down, unavailable
from pd_master.grammar.checker import GrammarChecker
from pd_master.media.attachment import Attachment
from pd_master.media.loader import MediaLoader
from pd_master.media.placeholders import PlaceholderInserter
from pd_master.observability.monitor import RequestMonitor
from pd_master.observability.request_trace import RequestTrace
from pd_master.scheduling.token_log import TokenLog
from pd_master.serving.async_dispatcher import AsyncDispatcher
from pd_master.serving.capabilities import BackendOptions, require_abilities
from pd_master.serving.output_processor import create_output_processors
from pd_master.serving.request import Delta, DeltaBatches, GenerationRequest, by_choice
from pd_master.serving.token_stream import TokenStream
from pd_master.text.tokenizer import Tokenizer


class InFlightRequests:
    def __init__(self) -> None:
        self.inside = 0
        self._closed = False
        self._empty = asyncio.Event()

    def require_open(self) -> None:
        if self._closed:
            raise shutting_down()

    @contextmanager
    def visit(self) -> Iterator[None]:
        self.require_open()
        self.inside += 1
        try:
            yield
        finally:
            self.inside -= 1
            if self._closed and not self.inside:
                self._empty.set()

    async def close(self) -> None:
        """Returns when the last request has ended."""
        self._closed = True
        if self.inside:
            await self._empty.wait()


class GenerationService:
    def __init__(
        self,
        model_names: Sequence[str],
        tokenizer: Tokenizer,
        template: ChatTemplate,
        media: MediaLoader,
        cluster: AsyncDispatcher,
        monitor: RequestMonitor,
        backend_options: BackendOptions,
        sampling_defaults: Mapping[str, float],
    ) -> None:
        self.model_names = list(dict.fromkeys(model_names))
        self.model_name = model_names[0]
        self.tokenizer = tokenizer
        self.template = template
        self.media = media
        self.cluster = cluster
        self.monitor = monitor
        self.backend_options = backend_options
        self.sampling_defaults = sampling_defaults
        self.grammars = GrammarChecker(tokenizer.vocabulary)
        self.door = InFlightRequests()

    @property
    def context_tokens(self) -> int:
        return min(self.tokenizer.max_model_len, self.cluster.registry.max_tokens or self.tokenizer.max_model_len)

    def placer(self, attachments: Sequence[Attachment]) -> PlaceholderInserter | None:
        """For files that are loaded, if there are any."""
        processor = self.media.processor
        return PlaceholderInserter(processor, self.tokenizer, attachments) if attachments and processor else None

    def require_model(self, name: str | None) -> None:
        if name not in (None, *self.model_names):
            message = f"model: this server runs {' or '.join(self.model_names)}, not {name!r:.200}"
            raise RequestError(404, "model_not_found", message, "model")

    def require_nodes(self) -> None:
        if missing := self.cluster.registry.missing_roles:
            raise unavailable(f"The cluster has no {' node and no '.join(missing)} node.")

    @contextmanager
    def answering(
        self, question: GenerationRequest, logs: list[TokenLog], trace: RequestTrace
    ) -> Iterator[DeltaBatches]:
        """Entering accepts the question or raises. Leaving stops whatever work remains."""
        self.require_nodes()
        require_abilities(question, [node.info for node in self.cluster.registry])
        with self.cluster.generating([log for log in logs if not log.complete]) as stream:
            trace.generations = list(stream.generations.values())
            trace.prompt_tokens = sum(len(log.prompt) for log in logs)
            bursts = self._bursts(question, logs, stream, trace)
            yield best_of(bursts, question) if question.candidates > question.choices else bursts

    async def _bursts(
        self, question: GenerationRequest, logs: list[TokenLog], stream: TokenStream, trace: RequestTrace
    ) -> DeltaBatches:
        processors = await asyncio.to_thread(create_output_processors, question, logs, self.tokenizer)
        deltas = [delta for processor in processors.values() for delta in processor.echo()]
        unfinished = len(logs) * question.candidates
        while True:
            if deltas:
                yield deltas
            for delta in deltas:
                if delta.finish_reason and not (unfinished := unfinished - 1):
                    trace.outcome = "length" if delta.finish_reason == "length" else "stop"
                    return
            deltas = []
            for log, item, node_id, at in await stream.take():
                deltas += (added := processors[log].add(item, node_id))
                if isinstance(item, Token) and added:
                    self.monitor.add_token(trace, added[0].index, at, from_draft=item.from_draft)
                    if added[0].finish_reason:
                        self.cluster.close(stream.generations[log], item.choice)


async def best_of(bursts: DeltaBatches, question: GenerationRequest) -> DeltaBatches:
    candidates = by_choice([delta async for burst in bursts for delta in burst])
    for prompt in range(len(question.prompts)):
        own = candidates[prompt * question.candidates : (prompt + 1) * question.candidates]
        ranked = sorted(own, key=_mean_logprob, reverse=True)[: question.choices]
        for index, answer in enumerate(ranked, prompt * question.choices):
            yield [replace(delta, index=index) for delta in answer]


def _mean_logprob(answer: list[Delta]) -> float:
    sampled = [
        token.logprobs.logprob for delta in answer if delta.token_ids for token in delta.scored if token.logprobs
    ]
    return fmean(sampled or [0])
