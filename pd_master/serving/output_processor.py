"""Turns tokens into deltas. Text, stops and tool calls depend on the tokens alone, whichever node sampled them."""

from collections.abc import Mapping, Sequence, Set

from baton_common.protocol.messages import Attempt, Logprobs, PromptLogprobs, SampledToken
from pd_master.chat.reply_parser import ReplyParser
from pd_master.scheduling.token_log import TokenLog
from pd_master.serving.request import Delta, FinishReason, GenerationRequest, HeldOutput, TokenLogprobs
from pd_master.text.detokenizer import Detokenizer
from pd_master.text.stops import StopFilter, StopStrings
from pd_master.text.tokenizer import Tokenizer


def create_output_processors(
    request: GenerationRequest, logs: Sequence[TokenLog], tokenizer: Tokenizer
) -> dict[TokenLog, "OutputProcessor"]:
    """Returns a processor for each log. It may be slow, and is safe to call on any thread."""
    hidden_ids = tokenizer.special_ids if request.skip_special_tokens else frozenset()
    if request.output_format is not None:
        hidden_ids -= tokenizer.special_ids_in(request.output_format.markup)
    spellings = {i: tokenizer.added_tokens[i] for i in hidden_ids} if request.stop_strings else {}
    stops = StopStrings(request.stop_strings, spellings)
    return {log: OutputProcessor(request, n, log, tokenizer, hidden_ids, stops) for n, log in enumerate(logs)}


class OutputProcessor:
    """Makes the deltas of one prompt's choices. The log may be ahead of it, so it reads only the log's fixed fields."""

    def __init__(
        self,
        request: GenerationRequest,
        prompt_index: int,
        log: TokenLog,
        tokenizer: Tokenizer,
        hidden_ids: Set[int],
        stops: StopStrings,
    ) -> None:
        self._log = log
        self._echo = request.prompts[prompt_index].echo
        self._indices = range(prompt_index * request.best_of, (prompt_index + 1) * request.best_of)
        self._logprobs = [TokenLogprobs(log.prompt[0], None, 0)] if request.sampling.top_logprobs is not None else []
        prefix = log.prompt if request.continues_prompt else ()
        offset = len(self._echo.text) if self._echo else 0
        self._unfinished: dict[int, _ChoiceOutputProcessor] = {}
        for choice, index in enumerate(self._indices):
            detokenizer = Detokenizer(tokenizer.backend, prefix, hidden_ids)
            output_format, nonce = request.output_format, request.random_bytes(f"calls {index}", 12)
            parser = ReplyParser(output_format, streamed=request.streamed, nonce=nonce) if output_format else None
            self._unfinished[choice] = _ChoiceOutputProcessor(parser, index, log, detokenizer, stops, offset)

    def echo(self) -> list[Delta]:
        """Returns the echoed prompt for each choice, or nothing while some of the prompt's logprobs are missing."""
        if self._echo is None or 0 < len(self._logprobs) < len(self._log.prompt):
            return []
        reason: FinishReason | None = "length" if self._log.max_length == len(self._log.prompt) else None
        return [Delta(index, self._echo.text, [], self._logprobs, reason) for index in self._indices]

    def replay(self, outputs: Mapping[int, HeldOutput]) -> list[Delta]:
        """Enters held tokens into the log, before it is dispatched. Nodes keep no logprobs, so theirs are blank."""
        log, deltas = self._log, []
        logprobs = None if log.sampling.top_logprobs is None else Logprobs(0.0, ())
        for choice, output in enumerate(map(outputs.get, self._indices)):
            if output is None:
                continue
            for position, token_id in enumerate(output.token_ids, len(log.prompt)):
                if choice in log.outputs:
                    log.append(token := SampledToken(Attempt("", 0, 0), position, token_id, choice, logprobs))
                    log.resumed_from = output.node
                    deltas += self.add(token, output.node.id)
                    if deltas[-1].finish_reason:
                        log.outputs.pop(choice, None)
        return deltas

    def add(self, item: SampledToken | PromptLogprobs, node_id: str) -> list[Delta]:
        if isinstance(item, PromptLogprobs):
            assert self._echo is not None
            for position, logprobs in enumerate(item.entries, item.position):
                self._logprobs.append(TokenLogprobs(self._log.prompt[position], logprobs, self._echo.offsets[position]))
            return self.echo()
        if item.choice not in self._unfinished:  # the node sampled this before the text showed that the choice ended
            return []
        delta = self._unfinished[item.choice].add(item, node_id)
        if delta.finish_reason is not None:
            del self._unfinished[item.choice]
        return [delta]


class _ChoiceOutputProcessor:
    """Passes one choice's tokens through the detokenizer, the stop filter, and the parser of a chat's reply."""

    def __init__(
        self,
        parser: ReplyParser | None,
        index: int,
        log: TokenLog,
        detokenizer: Detokenizer,
        stops: StopStrings,
        offset: int,
    ) -> None:
        self._index = index
        self._log = log
        self._detokenizer = detokenizer
        self._stops = StopFilter(stops)
        self._parser = parser
        self._offset = offset

    def add(self, token: SampledToken, node_id: str) -> Delta:
        logprobs = [TokenLogprobs(token.token_id, token.logprobs, self._offset)] if token.logprobs else []
        text, reason = self._detokenize(token)
        delta = Delta(self._index, text, [token.token_id], logprobs, reason, node_ids=[node_id])
        delta.stop_string = self._stops.found
        if (parser := self._parser) is not None:
            parsed = parser.add(text, last=reason is not None)
            delta.reasoning, delta.text, delta.tool_calls = parsed.reasoning, parsed.content, parsed.tool_calls
            if parser.done or (parser.calls and reason == "stop"):
                delta.finish_reason, delta.stop_string = "tool_calls", None
        return delta

    def _detokenize(self, token: SampledToken) -> tuple[str, FinishReason | None]:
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
