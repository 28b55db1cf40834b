"""Answers a question with one stream of deltas."""

from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager

from common.messages import Token
from pd_master.best_of import best_of
from pd_master.chat.template import ChatTemplate
from pd_master.cluster import Cluster
from pd_master.door import Door
from pd_master.errors import RequestError, unavailable
from pd_master.grammar.checker import GrammarChecker
from pd_master.monitor import Monitor
from pd_master.question import Delta, FinishReason, Question
from pd_master.text.tokenizer import Tokenizer
from pd_master.token_log import TokenLog
from pd_master.token_stream import TokenStream
from pd_master.trace import Trace
from pd_master.transcript import Transcript


class Service:
    def __init__(
        self, model_name: str, tokenizer: Tokenizer, template: ChatTemplate, cluster: Cluster, monitor: Monitor
    ) -> None:
        self.model_name = model_name
        self.tokenizer = tokenizer
        self.template = template
        self.cluster = cluster
        self.monitor = monitor
        self.grammars = GrammarChecker(tokenizer.vocabulary)
        self.door = Door()

    @property
    def context_tokens(self) -> int:
        return min(self.tokenizer.max_model_len, self.cluster.registry.max_tokens or self.tokenizer.max_model_len)

    def require_model(self, name: str | None) -> None:
        if name not in (None, self.model_name):
            message = f"model: this server runs {self.model_name}, not {name!r:.200}"
            raise RequestError(404, "model_not_found", message, "model")

    def require_nodes(self) -> None:
        if missing := self.cluster.registry.missing_roles:
            raise unavailable(f"The cluster has no {' node and no '.join(missing)} node.")

    @contextmanager
    def answering(self, question: Question, logs: list[TokenLog], trace: Trace) -> Iterator[AsyncIterator[Delta]]:
        """Entering accepts the question or raises. Leaving stops whatever work remains."""
        self.require_nodes()
        with self.cluster.generating([log for log in logs if not log.complete]) as stream:
            trace.generations = list(stream.generations.values())
            trace.prompt_tokens = sum(len(log.prompt) for log in logs)
            deltas = self._deltas(question, logs, stream, trace)
            yield best_of(deltas, question) if question.candidates > question.choices else deltas

    async def _deltas(
        self, question: Question, logs: list[TokenLog], stream: TokenStream, trace: Trace
    ) -> AsyncIterator[Delta]:
        transcripts = {log: Transcript(question, number, log, self.tokenizer) for number, log in enumerate(logs)}
        deltas = [delta for transcript in transcripts.values() for delta in transcript.echo()]
        reasons: list[FinishReason] = []
        while True:
            for delta in deltas:
                reasons += [delta.finish_reason] if delta.finish_reason else []
                yield delta
            if len(reasons) == len(logs) * question.candidates:
                break
            log, item, node_id, at = await stream.next()
            deltas = transcripts[log].add(item, node_id)
            if isinstance(item, Token) and deltas:
                self.monitor.add_token(trace, deltas[0].index, at, early=item.early)
                if deltas[0].finish_reason:
                    self.cluster.close(stream.generations[log], item.choice)
        trace.outcome = "length" if reasons[-1] == "length" else "stop"
