"""`/v1/completions`."""

from typing import Annotated, Any

from pydantic import BeforeValidator, PlainValidator

from pd_master.api.dialects.openai import OpenAIReply, OpenAIRequest
from pd_master.api.fields.sampling import TopCount
from pd_master.api.responses import Json
from pd_master.serving.admission import MAX_ANSWERS, check_length
from pd_master.serving.prompt import Prompt
from pd_master.serving.request import Delta, FieldNames, GenerationRequest, TokenLogprobs
from pd_master.serving.service import GenerationService
from pd_master.text.tokenizer import Tokenizer


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(item) is int for item in value)


def _prompts(value: Any) -> list[Any]:
    if isinstance(value, str) or _is_ids(value):
        return [value]
    if isinstance(value, list) and len(value) > MAX_ANSWERS:
        raise ValueError(f"a request may have at most {MAX_ANSWERS} prompts")
    if isinstance(value, list) and value and (all(isinstance(item, str) for item in value) or all(map(_is_ids, value))):
        return value
    raise ValueError("must be a text, a list of token ids, a list of texts or a list of lists of token ids")


Prompts = Annotated[
    list[str | list[int]],
    PlainValidator(_prompts, json_schema_input_type=str | list[str] | list[int] | list[list[int]]),
]


class CompletionRequest(OpenAIRequest):
    prompt: Prompts
    echo: bool = False
    logprobs: Annotated[TopCount | None, BeforeValidator(lambda value: None if value is False else value)] = None
    add_special_tokens: bool = True

    def question(self, service: GenerationService) -> GenerationRequest:
        max_tokens, field = self.limit(16, may_be_zero=self.echo)
        prompts = [self._encode(prompt, service.tokenizer) for prompt in self.prompt]
        return self.continuing(prompts, max_tokens, FieldNames(max_tokens=field), self.form(), service)

    def top_count(self) -> int | None:
        return self.logprobs

    def _encode(self, prompt: str | list[int], tokenizer: Tokenizer) -> Prompt:
        special = self.add_special_tokens
        if isinstance(prompt, str):
            tokenizer.check_fits(prompt, "prompt")
        ids = tokenizer.encode(prompt, "prompt", add_special_tokens=special) if isinstance(prompt, str) else prompt
        check_length(len(ids), tokenizer.max_model_len, "prompt")  # before the next prompt costs anything
        tokenizer.check_ids(ids, "prompt")
        return Prompt(tuple(ids), tokenizer.quote(prompt, add_special_tokens=special) if self.echo else None)


class CompletionReply(OpenAIReply[CompletionRequest]):
    request_type = CompletionRequest
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def _whole_content(self, answer: Delta) -> Json:
        return {"text": answer.text}

    def _chunk_content(self, delta: Delta) -> Json:
        return {"text": delta.text}

    def _logprobs(self, delta: Delta) -> Json:
        return {
            "tokens": [self.tokenizer.token_text(token.token_id) for token in delta.scored],
            "token_logprobs": [token.logprobs.logprob if token.logprobs else None for token in delta.scored],
            "top_logprobs": list(map(self._alternatives, delta.scored)),
            "text_offset": [token.offset for token in delta.scored],
        }

    def _alternatives(self, token: TokenLogprobs) -> dict[str, float] | None:
        """With the token itself. Of two tokens that are spelled alike, the likelier stands."""
        if token.logprobs is None:
            return None
        alternatives: dict[str, float] = {}
        for token_id, logprob in (*token.logprobs.top, (token.token_id, token.logprobs.logprob)):
            alternatives.setdefault(self.tokenizer.token_text(token_id), logprob)
        return alternatives
