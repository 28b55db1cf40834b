"""Answers a question with one stream of deltas."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from common.messages import Token
from pd_master.abilities import BackendOptions, require_abilities
from pd_master.best_of import best_of
from pd_master.chat.template import ChatTemplate
from pd_master.cluster import Cluster
from pd_master.door import Door
from pd_master.errors import RequestError, unavailable
from pd_master.grammar.checker import GrammarChecker
from pd_master.media.attachment import Attachment
from pd_master.media.loader import Loader
from pd_master.media.placing import Placer
from pd_master.monitor import Monitor
from pd_master.question import Bursts, Question
from pd_master.text.tokenizer import Tokenizer
from pd_master.token_log import TokenLog
from pd_master.token_stream import TokenStream
from pd_master.trace import Trace
from pd_master.transcript import open_transcripts


class Service:
    def __init__(
        self,
        model_names: Sequence[str],
        tokenizer: Tokenizer,
        template: ChatTemplate,
        media: Loader,
        cluster: Cluster,
        monitor: Monitor,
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
        self.door = Door()

    @property
    def context_tokens(self) -> int:
        return min(self.tokenizer.max_model_len, self.cluster.registry.max_tokens or self.tokenizer.max_model_len)

    def placer(self, attachments: Sequence[Attachment]) -> Placer | None:
        """For files that are loaded, if there are any."""
        processor = self.media.processor
        return Placer(processor, self.tokenizer, attachments) if attachments and processor else None

    def require_model(self, name: str | None) -> None:
        if name not in (None, *self.model_names):
            message = f"model: this server runs {' or '.join(self.model_names)}, not {name!r:.200}"
            raise RequestError(404, "model_not_found", message, "model")

    def require_nodes(self) -> None:
        if missing := self.cluster.registry.missing_roles:
            raise unavailable(f"The cluster has no {' node and no '.join(missing)} node.")

    @contextmanager
    def answering(self, question: Question, logs: list[TokenLog], trace: Trace) -> Iterator[Bursts]:
        """Entering accepts the question or raises. Leaving stops whatever work remains."""
        self.require_nodes()
        require_abilities(question, [member.info for member in self.cluster.registry])
        with self.cluster.generating([log for log in logs if not log.complete]) as stream:
            trace.generations = list(stream.generations.values())
            trace.prompt_tokens = sum(len(log.prompt) for log in logs)
            bursts = self._bursts(question, logs, stream, trace)
            yield best_of(bursts, question) if question.candidates > question.choices else bursts

    async def _bursts(self, question: Question, logs: list[TokenLog], stream: TokenStream, trace: Trace) -> Bursts:
        transcripts = await asyncio.to_thread(open_transcripts, question, logs, self.tokenizer)
        deltas = [delta for transcript in transcripts.values() for delta in transcript.echo()]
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
                deltas += (added := transcripts[log].add(item, node_id))
                if isinstance(item, Token) and added:
                    self.monitor.add_token(trace, added[0].index, at, early=item.early)
                    if added[0].finish_reason:
                        self.cluster.close(stream.generations[log], item.choice)
