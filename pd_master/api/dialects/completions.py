"""OpenAI's `/v1/completions`."""

from typing import Annotated, Any

from pydantic import BeforeValidator, PlainValidator

from pd_master.api.dialects.openai import OpenAIFormatter, OpenAIRequest
from pd_master.api.fields.sampling import NumLogprobs
from pd_master.api.responses import Json
from pd_master.serving.input_processor import MAX_SEQUENCES, InputProcessor, check_length
from pd_master.serving.request import ClientFieldNames, Delta, GenerationRequest, TokenLogprobs
from pd_master.text.tokenizer import TokenizedPrompt, Tokenizer


def _is_token_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(item) is int for item in value)


def _prompts(value: Any) -> list[Any]:
    if isinstance(value, str) or _is_token_ids(value):
        return [value]
    if isinstance(value, list) and len(value) > MAX_SEQUENCES:
        raise ValueError(f"a request may have at most {MAX_SEQUENCES} prompts")
    if (
        isinstance(value, list)
        and value
        and (all(isinstance(item, str) for item in value) or all(map(_is_token_ids, value)))
    ):
        return value
    raise ValueError("must be a text, a list of token ids, a list of texts or a list of lists of token ids")


Prompts = Annotated[
    list[str | list[int]],
    PlainValidator(_prompts, json_schema_input_type=str | list[str] | list[int] | list[list[int]]),
]


class CompletionRequest(OpenAIRequest):
    prompt: Prompts
    echo: bool = False
    logprobs: Annotated[NumLogprobs | None, BeforeValidator(lambda value: None if value is False else value)] = None
    add_special_tokens: bool = True

    def to_request(self, processor: InputProcessor) -> GenerationRequest:
        max_tokens = self.output_limit(16, may_be_zero=self.echo)
        prompts = [self._encode(prompt, processor.tokenizer) for prompt in self.prompt]
        return self.completion_request(prompts, max_tokens, ClientFieldNames(), self.constraint(), processor)

    def num_logprobs(self) -> int | None:
        return self.logprobs

    def _encode(self, prompt: str | list[int], tokenizer: Tokenizer) -> TokenizedPrompt:
        special = self.add_special_tokens
        if isinstance(prompt, str):
            tokenizer.check_fits(prompt, "prompt")
        ids = tokenizer.encode(prompt, "prompt", add_special_tokens=special) if isinstance(prompt, str) else prompt
        check_length(len(ids), tokenizer.max_model_len, "prompt")  # fail before time is spent on the next prompt
        tokenizer.check_ids(ids, "prompt")
        return TokenizedPrompt(tuple(ids), tokenizer.echo(prompt, add_special_tokens=special) if self.echo else None)


class CompletionFormatter(OpenAIFormatter[CompletionRequest]):
    body_type = CompletionRequest
    id_prefix, full_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def _full_content(self, delta: Delta) -> Json:
        return {"text": delta.text}

    _chunk_content = _full_content

    def _logprobs(self, delta: Delta) -> Json:
        return {
            "tokens": [self.tokenizer.token_text(token.token_id) for token in delta.logprobs],
            "token_logprobs": [token.logprobs.logprob if token.logprobs else None for token in delta.logprobs],
            "top_logprobs": list(map(self._top_logprobs, delta.logprobs)),
            "text_offset": [token.offset for token in delta.logprobs],
        }

    def _top_logprobs(self, token: TokenLogprobs) -> dict[str, float] | None:
        """The sampled token is included. If two tokens are spelled alike, the likelier one is kept."""
        if token.logprobs is None:
            return None
        top: dict[str, float] = {}
        for token_id, logprob in (*token.logprobs.top, (token.token_id, token.logprobs.logprob)):
            top.setdefault(self.tokenizer.token_text(token_id), logprob)
        return top
