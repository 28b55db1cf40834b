"""LightLLM's way of sending files beside a plain prompt.

LightLLM's `/generate` and `/generate_stream`.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PositiveInt, PrivateAttr, model_validator

from pd_master.api.bodies import JsonBody
from pd_master.api.dialects.base import GenerationBody, Reply, StreamedReply
from pd_master.api.fields.sampling import ChoiceOptions
from pd_master.api.fields.structured_output import OptionalSchema, only_form
from pd_master.api.responses import Json, error_body
from pd_master.errors import RequestError, invalid
from pd_master.grammar.constraints import OutputConstraint
from pd_master.media.attachment import Attachment, Kind
from pd_master.serving.prompt import Prompt
from pd_master.serving.request import Delta, FieldNames, GenerationRequest, by_choice, fold
from pd_master.serving.service import GenerationService


class MultimodalFile(JsonBody):
    type: Literal["base64", "url"]
    data: str


class MultimodalParams(JsonBody):
    images: list[MultimodalFile] = Field(default=[], fail_fast=True)
    audios: list[MultimodalFile] = Field(default=[], fail_fast=True)


class MultimodalFields(JsonBody):
    multimodal_params: MultimodalParams = MultimodalParams()
    _attachments: list[tuple[str, Attachment]] = PrivateAttr()

    def model_post_init(self, _: object) -> None:
        lists: dict[Kind, list[MultimodalFile]] = {
            "image": self.multimodal_params.images,
            "audio": self.multimodal_params.audios,
        }
        self._attachments = [
            (
                "multimodal_params",
                Attachment(kind, file.data) if file.type == "url" else Attachment.of_base64(kind, file.data),
            )
            for kind, files in lists.items()
            for file in files
        ]

    def attachments(self) -> list[tuple[str, Attachment]]:
        return self._attachments

    def prompt_of(self, text: str, field: str, service: GenerationService, *, add_special_tokens: bool) -> Prompt:
        """The files go where the text has the model's placeholder, or before it if it has none."""
        if (placer := service.placer([attachment for _, attachment in self._attachments])) is None:
            return Prompt(service.tokenizer.encode(text, field, add_special_tokens=add_special_tokens))
        if placer.placeholder not in text:
            text = placer.placeholder * len(placer.media) + text
        return placer.prompt(text, field, add_special_tokens=add_special_tokens)


class GenerateParameters(ChoiceOptions):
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

    def form(self) -> OutputConstraint | None:
        pattern, schema, source = self.regular_constraint, self.guided_json, self.guided_grammar
        return only_form(
            OutputConstraint.of_regex(pattern, "parameters.regular_constraint") if pattern else None,
            None if schema is None else OutputConstraint.of_schema(schema, "parameters.guided_json"),
            OutputConstraint.of_grammar(source, "parameters.guided_grammar") if source else None,
        )


class GenerateRequest(MultimodalFields, GenerationBody):
    inputs: str
    parameters: GenerateParameters = GenerateParameters()

    def question(self, service: GenerationService) -> GenerationRequest:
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

    def question(self, service: GenerationService) -> GenerationRequest:
        if not self.stream:
            raise invalid("stream", "this route always streams; use /generate")
        if self.parameters.counts() != (1, 1):
            raise invalid("parameters.n", "this route streams only one answer")
        return super().question(service)

    def scored(self) -> bool:
        return True


class GenerateReply(Reply[GenerateRequest]):
    request_type: ClassVar[type[GenerationBody]] = GenerateRequest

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
        ((token_id, logprobs, _),) = delta.scored
        self._counts[delta.index] += 1
        return {
            "id": token_id,
            "text": delta.text,
            "logprob": logprobs.logprob if logprobs else None,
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
