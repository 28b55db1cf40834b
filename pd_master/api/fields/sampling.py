"""The sampling fields that every dialect has, and the `GenerationRequest` that is built from them."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Self

from pydantic import AliasChoices, BeforeValidator, Field, NonNegativeInt, ValidationError

from baton_common.protocol.sampling_params import SamplingParams
from pd_master.api.fields.unsupported import RejectsUnsupported
from pd_master.chat.conversation import Conversation
from pd_master.errors import invalid
from pd_master.grammar.constraints import OutputConstraint
from pd_master.serving.capabilities import encode_backend_options
from pd_master.serving.input_processor import InputProcessor
from pd_master.serving.request import ClientFieldNames, GenerationRequest
from pd_master.text.tokenizer import TokenizedPrompt

logger = logging.getLogger(__name__)


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


_StopString = Annotated[str, Field(min_length=1, max_length=1000)]
_StopStrings = Annotated[
    list[_StopString], Field(max_length=64), BeforeValidator(_as_list, json_schema_input_type=str | list[str])
]
NumLogprobs = Annotated[int, Field(ge=0, le=20)]
_ChoiceCount = Annotated[int, Field(ge=1, le=128)]


def _parse_logit_bias(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if not all(key.isascii() and key.isdigit() and len(key) < 12 for key in value):
        raise ValueError("each key must be a token id")
    if not all(type(bias) in (int, float) and -100 <= bias <= 100 for bias in value.values()):
        raise ValueError("each bias must be a number from -100 to 100")
    return {int(key): bias for key, bias in value.items()}


class SamplingOptions(RejectsUnsupported):
    checkpoint_fields: ClassVar[tuple[str, ...]] = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")

    do_sample: bool = True
    temperature: float = Field(default=1.0, ge=0, le=1e6)
    top_p: float = Field(default=1.0, ge=0, le=1)
    top_k: int = Field(default=0, ge=-1)
    min_p: float = Field(default=0.0, ge=0, le=1)
    seed: int | None = None
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    repetition_penalty: float = Field(default=1.0, gt=0)
    logit_bias: Annotated[dict[int, float], BeforeValidator(_parse_logit_bias)] = Field(default={})
    min_tokens: NonNegativeInt = Field(default=0, validation_alias=AliasChoices("min_tokens", "min_new_tokens"))
    stop: _StopStrings = Field(default=[], validation_alias=AliasChoices("stop", "stop_sequences"))
    stop_token_ids: list[int] = Field(default=[], max_length=1024)
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    cache_salt: str = Field(default="", max_length=1024)
    priority: int = Field(default=0, ge=-(2**31), lt=2**31)
    backend_options: dict[str, Any] = Field(default={})

    def with_defaults(self, defaults: Mapping[str, float]) -> Self:
        """Returns a copy that has the checkpoint's defaults in the fields that the client left out."""
        unset = (defaults.keys() & self.checkpoint_fields) - self.model_fields_set
        return self.model_copy(update={name: defaults[name] for name in unset})

    def completion_request(
        self,
        prompts: list[TokenizedPrompt],
        max_tokens: int | None,
        names: ClientFieldNames,
        constraint: OutputConstraint | None,
        processor: InputProcessor,
    ) -> GenerationRequest:
        filled = self.with_defaults(processor.sampling_defaults)
        sampling = SamplingParams(
            temperature=filled.temperature if self.do_sample else 0.0,
            top_k=filled.top_k if 0 < filled.top_k < 2**31 else 0,
            top_p=filled.top_p,
            seed=(self.seed or 0) % 2**64,
            min_p=filled.min_p,
            repetition_penalty=filled.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=tuple(self.logit_bias.items()),
            grammar=constraint.grammar if constraint else None,
            min_tokens=self.min_tokens,
            top_logprobs=self.num_logprobs(),
            backend_options=encode_backend_options(self.backend_options),
        )
        n, best_of = self.n_and_best_of()
        return GenerationRequest(
            prompts,
            max_tokens,
            sampling,
            seeded=self.seed is not None,
            n=n,
            best_of=best_of,
            stop_strings=tuple(self.stop),
            stop_ids=frozenset(self.stop_token_ids),
            ignore_eos=self.ignore_eos,
            cache_salt=self.cache_salt,
            priority=self.priority,
            skip_special_tokens=self.skip_special_tokens,
            field_names=names._replace(grammar=constraint.field) if constraint else names,
        )

    def chat_request(
        self,
        conversation: Conversation,
        max_tokens: int | None,
        constraint: OutputConstraint | None,
        processor: InputProcessor,
    ) -> GenerationRequest:
        prompt, output_format, grammar, grammar_field = processor.encode_chat_for_generation(conversation, constraint)
        names = ClientFieldNames(conversation.field_name, grammar_field)
        request = self.completion_request([prompt], max_tokens, names, None, processor).with_grammar(grammar)
        return replace(request, output_format=output_format, continues_prompt=conversation.continue_final_message)

    def num_logprobs(self) -> int | None:
        """Returns how many top logprobs each token lists, or None if the client wants no logprobs."""
        return None

    def n_and_best_of(self) -> tuple[int, int]:
        return 1, 1


class ChoiceOptions(SamplingOptions):
    n: _ChoiceCount = 1
    best_of: _ChoiceCount | None = None

    def n_and_best_of(self) -> tuple[int, int]:
        if self.best_of is not None and self.best_of < self.n:
            raise invalid("best_of", "it must be at least n")
        return self.n, self.best_of or self.n


def sampling_defaults(generation_config: Mapping[str, Any]) -> dict[str, float]:
    """Reads the defaults in `generation_config.json`. As in vLLM, its `do_sample` and its lengths are ignored."""
    defaults = {}
    for name in SamplingOptions.checkpoint_fields:
        if (value := generation_config.get(name)) is not None:
            try:
                defaults[name] = getattr(SamplingOptions.model_validate({name: value}), name)
            except ValidationError as error:
                logger.warning("ignoring the checkpoint's %s of %.50r: %s", name, value, error.errors()[0]["msg"])
    if defaults:
        listing = ", ".join(f"{name} {value:g}" for name, value in defaults.items())
        logger.info("the checkpoint's defaults apply where a request gives none: %s", listing)
    return defaults
