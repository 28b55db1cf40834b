"""LightLLM's `/generate` and `/generate_stream`."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, ClassVar

from pydantic import Field, PositiveInt, model_validator

from pd_master.api.dialects.base import GenerationRequest, Reply, StreamedReply
from pd_master.api.dialects.formats import OptionalSchema, only_form
from pd_master.api.dialects.multimodal import WithFiles
from pd_master.api.dialects.sampling import ChoiceOptions
from pd_master.api.encoding import Json, error_body
from pd_master.errors import RequestError, invalid
from pd_master.grammar.forms import Form
from pd_master.question import Delta, FieldNames, Question, by_choice, fold
from pd_master.service import Service


class Parameters(ChoiceOptions):
    do_sample: bool = False
    max_new_tokens: PositiveInt = 16
    stop_id_sequences: list[Annotated[list[int], Field(min_length=1, max_length=100)]] = Field(
        default=[], max_length=64
    )
    add_special_tokens: bool = True
    return_details: bool = False
    regular_constraint: str | None = None
    guided_json: OptionalSchema = None
    guided_grammar: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _as_lightllm_means_them(cls, data: Any) -> Any:
        """Stop sequences may be lists of token ids."""
        if not isinstance(data, dict):
            return data
        data = dict(data)
        if isinstance(stops := data.get("stop_sequences"), list) and stops and isinstance(stops[0], list):
            data["stop_id_sequences"] = data.pop("stop_sequences")
        return data

    def form(self) -> Form | None:
        pattern, schema, source = self.regular_constraint, self.guided_json, self.guided_grammar
        return only_form(
            Form.of_regex(pattern, "parameters.regular_constraint") if pattern else None,
            None if schema is None else Form.of_schema(schema, "parameters.guided_json"),
            Form.of_grammar(source, "parameters.guided_grammar") if source else None,
        )


class GenerateRequest(WithFiles, GenerationRequest):
    inputs: str
    parameters: Parameters = Parameters()

    def question(self, service: Service) -> Question:
        options = self.parameters
        service.tokenizer.check_fits(self.inputs, "inputs")
        prompt = self.prompt_of(self.inputs, "inputs", service, add_special_tokens=options.add_special_tokens)
        names = FieldNames("inputs", "parameters.max_new_tokens")
        question = options.continuing([prompt], options.max_new_tokens, names, options.form(), service)
        sequences = options.stop_id_sequences
        service.tokenizer.check_ids([token_id for ids in sequences for token_id in ids], "parameters.stop_sequences")
        texts = [service.tokenizer.decode(ids) for ids in sequences if len(ids) > 1]
        return replace(
            question,
            sampling=replace(question.sampling, top_logprobs=0 if self.scored() else None),
            stop_ids=question.stop_ids | {ids[0] for ids in sequences if len(ids) == 1},
            stop_strings=(*question.stop_strings, *filter(None, texts)),
        )

    def scored(self) -> bool:
        return self.parameters.return_details


class GenerateStreamRequest(GenerateRequest):
    stream: bool = True

    def question(self, service: Service) -> Question:
        if not self.stream:
            raise invalid("stream", "this route always streams; use /generate")
        if self.parameters.counts() != (1, 1):
            raise invalid("parameters.n", "this route streams only one answer")
        return super().question(service)

    def scored(self) -> bool:
        return True


class GenerateReply(Reply[GenerateRequest]):
    request_type: ClassVar[type[GenerationRequest]] = GenerateRequest

    def whole(self, deltas: list[Delta]) -> Json:
        """Apart from the texts, what there is one of stands by itself, and what there are several of in a list."""
        choices = by_choice(deltas)
        answers = list(map(fold, choices))
        each: dict[str, list[Any]] = {
            "count_output_tokens": [len(answer.token_ids) for answer in answers],
            "finish_reason": [answer.finish_reason for answer in answers],
        }
        if self.request.scored():
            each["tokens"] = [list(map(self._token, choice)) for choice in choices]
        return {
            "generated_text": [answer.text for answer in answers],
            "prompt_tokens": self.trace.prompt_tokens,
            **{name: values[0] if len(values) == 1 else values for name, values in each.items()},
        }

    @staticmethod
    def error_body(error: RequestError) -> Json:
        return {**error_body(error), "message": error.message}

    def _token(self, delta: Delta) -> Json:
        ((token_id, score, _),) = delta.scored
        self._counts[delta.index] += 1
        return {
            "id": token_id,
            "text": delta.text,
            "logprob": score.logprob if score else None,
            "special": token_id in self.tokenizer.special_ids,
            "count_output_tokens": self._counts[delta.index],
            "prompt_tokens": self.trace.prompt_tokens,
        }

    @cached_property
    def _counts(self) -> Counter[int]:
        return Counter()


class GenerateStreamReply(GenerateReply, StreamedReply[GenerateRequest]):
    request_type = GenerateStreamRequest

    def events(self, delta: Delta) -> Iterator[Json]:
        ending = {"finished": delta.finish_reason is not None, "finish_reason": delta.finish_reason}
        yield {"token": self._token(delta), "generated_text": None, **ending, "details": None}

    def frame(self, event: Json, data: str) -> str:
        return f"data:{data}\n\n"
