"""Tokens into deltas. Text, stops and calls derive from the tokens alone, whichever node sampled them."""

from collections.abc import Sequence, Set

from baton_common.protocol.messages import PromptLogprobs, Token
from pd_master.chat.reasoning_parser import ReasoningParser
from pd_master.chat.tool_call_parser import ToolCall
from pd_master.scheduling.token_log import TokenLog
from pd_master.serving.request import Delta, FinishReason, GenerationRequest, TokenLogprobs
from pd_master.text.detokenizer import Detokenizer
from pd_master.text.stops import StopFilter, StopStrings
from pd_master.text.tokenizer import Tokenizer


def create_output_processors(
    question: GenerationRequest, logs: Sequence[TokenLog], tokenizer: Tokenizer
) -> dict[TokenLog, "OutputProcessor"]:
    """This may be slow, and is safe on any thread."""
    hidden_ids = tokenizer.special_ids if question.skip_special_tokens else frozenset()
    hidden_ids -= set(map(tokenizer.backend.token_to_id, question.layout.markers))
    spellings = {i: tokenizer.added_tokens[i] for i in hidden_ids} if question.stop_strings else {}
    stops = StopStrings(question.stop_strings, spellings)
    return {
        log: OutputProcessor(question, number, log, tokenizer, hidden_ids, stops) for number, log in enumerate(logs)
    }


class OutputProcessor:
    """Of one prompt's choices. The log may be ahead of it, so it reads only what never changes there."""

    def __init__(
        self,
        question: GenerationRequest,
        number: int,
        log: TokenLog,
        tokenizer: Tokenizer,
        hidden_ids: Set[int],
        stops: StopStrings,
    ) -> None:
        self._log = log
        self._quote = question.prompts[number].echo
        self._indices = range(number * question.candidates, (number + 1) * question.candidates)
        self._scored = [TokenLogprobs(log.prompt[0], None, 0)] if question.sampling.top_logprobs is not None else []
        before = log.prompt if question.continues_prompt else ()
        start = len(self._quote.text) if self._quote else 0
        self._open = {
            choice: _ChoiceOutput(
                question, index, log, Detokenizer(tokenizer.backend, before, hidden_ids), stops, start
            )
            for choice, index in enumerate(self._indices)
        }

    def echo(self) -> list[Delta]:
        """The prompt, for each choice, once all the scores that it needs are in."""
        if self._quote is None or 0 < len(self._scored) < len(self._log.prompt):
            return []
        reason: FinishReason | None = "length" if self._log.max_length == len(self._log.prompt) else None
        return [Delta(index, self._quote.text, [], self._scored, reason) for index in self._indices]

    def add(self, item: Token | PromptLogprobs, node_id: str) -> list[Delta]:
        if isinstance(item, PromptLogprobs):
            assert self._quote is not None
            for position, logprobs in enumerate(item.entries, item.position):
                self._scored.append(TokenLogprobs(self._log.prompt[position], logprobs, self._quote.offsets[position]))
            return self.echo()
        if item.choice not in self._open:  # it was sampled before the text showed that the choice had ended
            return []
        delta = self._open[item.choice].add(item, node_id)
        if delta.finish_reason is not None:
            del self._open[item.choice]
        return [delta]


class _ChoiceOutput:
    def __init__(
        self,
        question: GenerationRequest,
        index: int,
        log: TokenLog,
        detokenizer: Detokenizer,
        stops: StopStrings,
        start: int,
    ) -> None:
        self._index = index
        self._log = log
        self._detokenizer = detokenizer
        self._stops = StopFilter(stops)
        self._reasoning = ReasoningParser(question.layout.stage)
        self._calls = question.layout.call_parser()
        self._offset = start

    def add(self, token: Token, node_id: str) -> Delta:
        scored = [TokenLogprobs(token.token_id, token.logprobs, self._offset)] if token.logprobs else []
        text, reason = self._read(token)
        reasoning, text = self._reasoning.add(text, last=reason is not None)
        calls: list[ToolCall] = []
        if self._calls is not None:
            text, calls = self._calls.add(text, last=reason is not None)
            if self._calls.done or (self._calls.calls and reason == "stop"):
                reason = "tool_calls"
        return Delta(self._index, text, [token.token_id], scored, reason, reasoning, calls, [node_id])

    def _read(self, token: Token) -> tuple[str, FinishReason | None]:
        reason: FinishReason | None = None
        if token.token_id in self._log.stop_ids:
            text, reason = self._detokenizer.flush(), "stop"
        elif token.position + 1 == self._log.max_length:
            text, reason = self._detokenizer.add(token.token_id) + self._detokenizer.flush(), "length"
        else:
            text = self._detokenizer.add(token.token_id)
        self._offset += len(text)
        if token.position - len(self._log.prompt) >= self._log.sampling.min_tokens:
            text = self._stops.add(text, token.token_id, last=reason is not None)
        return text, "stop" if self._stops.found else reason
