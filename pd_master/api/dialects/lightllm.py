"""LightLLM's `/generate` and `/generate_stream`."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PositiveInt, PrivateAttr, model_validator

from pd_master.api.bodies import JsonBody
from pd_master.api.dialects.base import GenerationRequestBody, ReplyFormatter, StreamFormatter
from pd_master.api.fields.sampling import ChoiceOptions
from pd_master.api.fields.structured_output import OptionalSchema, single_constraint
from pd_master.api.responses import Json, error_body
from pd_master.errors import RequestError, invalid
from pd_master.grammar.constraints import OutputConstraint
from pd_master.media.attachment import Attachment, Attachments, Kind
from pd_master.serving.input_processor import InputProcessor
from pd_master.serving.request import ClientFieldNames, Delta, GenerationRequest, by_choice, merge_deltas

_StopIds = Annotated[list[int], Field(min_length=1, max_length=100)]


class LightLlmMediaFile(JsonBody):
    type: Literal["base64", "url"]
    data: str

    def attachment(self, kind: Kind) -> Attachment:
        return Attachment(kind, self.data) if self.type == "url" else Attachment.of_base64(kind, self.data)


class LightLlmMediaParams(JsonBody):
    images: list[LightLlmMediaFile] = Field(default=[], fail_fast=True)
    audios: list[LightLlmMediaFile] = Field(default=[], fail_fast=True)


class LightLlmMediaFields(JsonBody):
    """LightLLM's way of sending files beside a plain prompt."""

    multimodal_params: LightLlmMediaParams = LightLlmMediaParams()
    _attachments: Attachments = PrivateAttr()

    def model_post_init(self, _: object) -> None:
        images = [file.attachment("image") for file in self.multimodal_params.images]
        audios = [file.attachment("audio") for file in self.multimodal_params.audios]
        self._attachments = [("multimodal_params", attachment) for attachment in images + audios]

    def attachments(self) -> Attachments:
        return self._attachments


class LightLlmParameters(ChoiceOptions):
    do_sample: bool = False
    max_new_tokens: PositiveInt = 16
    stop_id_sequences: list[_StopIds] = Field(default=[], max_length=64)
    add_special_tokens: bool = True
    return_details: bool = False
    regular_constraint: str | None = None
    guided_json: OptionalSchema = None
    guided_grammar: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _separate_stop_ids(cls, data: Any) -> Any:
        """LightLLM's `stop_sequences` may be lists of token ids, which are moved to a field of their own."""
        if not isinstance(data, dict):
            return data
        data = dict(data)
        if isinstance(stops := data.get("stop_sequences"), list) and stops and isinstance(stops[0], list):
            data["stop_id_sequences"] = data.pop("stop_sequences")
        return data

    def constraint(self) -> OutputConstraint | None:
        pattern, schema, source = self.regular_constraint, self.guided_json, self.guided_grammar
        return single_constraint(
            OutputConstraint.of_regex(pattern, "parameters.regular_constraint") if pattern else None,
            None if schema is None else OutputConstraint.of_schema(schema, "parameters.guided_json"),
            OutputConstraint.of_grammar(source, "parameters.guided_grammar") if source else None,
        )


class LightLlmRequest(LightLlmMediaFields, GenerationRequestBody):
    inputs: str
    parameters: LightLlmParameters = LightLlmParameters()

    def to_request(self, processor: InputProcessor) -> GenerationRequest:
        options, special = self.parameters, self.parameters.add_special_tokens
        processor.tokenizer.check_fits(self.inputs, "inputs")
        prompt = processor.encode_text(self.inputs, "inputs", self._attachments, add_special_tokens=special)
        names = ClientFieldNames("inputs")
        request = options.completion_request([prompt], options.max_new_tokens, names, options.constraint(), processor)
        sequences = options.stop_id_sequences
        processor.tokenizer.check_ids([token_id for ids in sequences for token_id in ids], "parameters.stop_sequences")
        texts = [processor.tokenizer.decode(ids) for ids in sequences if len(ids) > 1]
        return replace(
            request,
            sampling=replace(request.sampling, top_logprobs=0 if self.needs_logprobs() else None),
            stop_ids=request.stop_ids | {ids[0] for ids in sequences if len(ids) == 1},
            stop_strings=(*request.stop_strings, *filter(None, texts)),
        )

    def needs_logprobs(self) -> bool:
        return self.parameters.return_details


class LightLlmStreamRequest(LightLlmRequest):
    stream: bool = True

    def to_request(self, processor: InputProcessor) -> GenerationRequest:
        if not self.stream:
            raise invalid("stream", "this route always streams; use /generate")
        if self.parameters.n_and_best_of() != (1, 1):
            raise invalid("parameters.n", "this route streams only one answer")
        return super().to_request(processor)

    def needs_logprobs(self) -> bool:
        return True


class LightLlmFormatter(ReplyFormatter[LightLlmRequest]):
    body_type: ClassVar[type[GenerationRequestBody]] = LightLlmRequest

    def full(self, deltas: list[Delta]) -> Json:
        """As in LightLLM, `generated_text` is always a list, and the other fields only if there are several choices."""
        choices = by_choice(deltas)
        outputs = list(map(merge_deltas, choices))
        per_choice: dict[str, list[Any]] = {
            "count_output_tokens": [len(output.token_ids) for output in outputs],
            "finish_reason": [output.finish_reason for output in outputs],
        }
        if self.body.needs_logprobs():
            per_choice["tokens"] = [list(map(self._token, choice)) for choice in choices]
        return {
            "generated_text": [output.text for output in outputs],
            "prompt_tokens": self.trace.prompt_tokens,
            **{name: values[0] if len(values) == 1 else values for name, values in per_choice.items()},
        }

    @staticmethod
    def error_body(error: RequestError) -> Json:
        return {**error_body(error), "message": error.message}

    def _token(self, delta: Delta) -> Json:
        ((token_id, logprobs, _),) = delta.logprobs
        self._output_tokens[delta.index] += 1
        return {
            "id": token_id,
            "text": delta.text,
            "logprob": logprobs.logprob if logprobs else None,
            "special": token_id in self.tokenizer.special_ids,
            "count_output_tokens": self._output_tokens[delta.index],
            "prompt_tokens": self.trace.prompt_tokens,
        }

    @cached_property
    def _output_tokens(self) -> Counter[int]:
        return Counter()


class LightLlmStreamFormatter(LightLlmFormatter, StreamFormatter[LightLlmRequest]):
    body_type = LightLlmStreamRequest

    def events(self, delta: Delta) -> Iterator[Json]:
        ending = {"finished": delta.finish_reason is not None, "finish_reason": delta.finish_reason}
        yield {"token": self._token(delta), "generated_text": None, **ending, "details": None}

    def frame(self, event: Json, data: str) -> str:
        return f"data:{data}\n\n"
