"""The sampling fields, which every route has."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Self

from pydantic import AliasChoices, BeforeValidator, Field, NonNegativeInt, ValidationError

from baton_common.protocol.sampling_params import SamplingParams
from pd_master.api.fields.unsupported import CheckedFields
from pd_master.chat.conversation import Conversation
from pd_master.chat.output_format import OutputFormat
from pd_master.errors import invalid
from pd_master.grammar.constraints import OutputConstraint
from pd_master.serving.capabilities import BackendOptions
from pd_master.serving.prompt import Prompt
from pd_master.serving.request import FieldNames, GenerationRequest
from pd_master.serving.service import GenerationService

log = logging.getLogger(__name__)


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


_StopString = Annotated[str, Field(min_length=1, max_length=1000)]
_StopStrings = Annotated[
    list[_StopString], Field(max_length=64), BeforeValidator(_listed, json_schema_input_type=str | list[str])
]
TopCount = Annotated[int, Field(ge=0, le=20)]
_ChoiceCount = Annotated[int, Field(ge=1, le=128)]


def _biases(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if not all(key.isascii() and key.isdigit() and len(key) < 12 for key in value):
        raise ValueError("each key must be a token id")
    if not all(type(bias) in (int, float) and -100 <= bias <= 100 for bias in value.values()):
        raise ValueError("each bias must be a number from -100 to 100")
    return {int(key): bias for key, bias in value.items()}


class SamplingOptions(CheckedFields):
    set_by_checkpoint: ClassVar[tuple[str, ...]] = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")

    do_sample: bool = True
    temperature: float = Field(default=1.0, ge=0, le=1e6)
    top_p: float = Field(default=1.0, ge=0, le=1)
    top_k: int = Field(default=0, ge=-1)
    min_p: float = Field(default=0.0, ge=0, le=1)
    seed: int | None = None
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    repetition_penalty: float = Field(default=1.0, gt=0)
    logit_bias: Annotated[dict[int, float], BeforeValidator(_biases)] = Field(default={})
    min_tokens: NonNegativeInt = Field(default=0, validation_alias=AliasChoices("min_tokens", "min_new_tokens"))
    stop: _StopStrings = Field(default=[], validation_alias=AliasChoices("stop", "stop_sequences"))
    stop_token_ids: list[int] = Field(default=[], max_length=1024)
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    cache_salt: str = Field(default="", max_length=1024)
    priority: int = Field(default=0, ge=-(2**31), lt=2**31)
    backend_options: dict[str, Any] = Field(default={})

    def with_defaults(self, defaults: Mapping[str, float]) -> Self:
        """The checkpoint's values, in the fields that the request has left out."""
        left_out = (defaults.keys() & self.set_by_checkpoint) - self.model_fields_set
        return self.model_copy(update={name: defaults[name] for name in left_out})

    def continuing(
        self,
        prompts: list[Prompt],
        max_tokens: int | None,
        names: FieldNames,
        form: OutputConstraint | None,
        service: GenerationService,
    ) -> GenerationRequest:
        filled = self.with_defaults(service.sampling_defaults)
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
            grammar=form.grammar if form else None,
            min_tokens=self.min_tokens,
            top_logprobs=self.top_count(),
            backend_options=BackendOptions.encode(self.backend_options),
        )
        choices, candidates = self.counts()
        return GenerationRequest(
            prompts,
            max_tokens,
            sampling,
            seeded=self.seed is not None,
            choices=choices,
            candidates=candidates,
            stop_strings=tuple(self.stop),
            stop_ids=frozenset(self.stop_token_ids),
            ignore_eos=self.ignore_eos,
            cache_salt=self.cache_salt,
            priority=self.priority,
            skip_special_tokens=self.skip_special_tokens,
            names=names._replace(grammar=form.field) if form else names,
        )

    def answering(
        self,
        conversation: Conversation,
        max_tokens: int | None,
        names: FieldNames,
        form: OutputConstraint | None,
        service: GenerationService,
    ) -> GenerationRequest:
        text = conversation.render(service.template)
        service.tokenizer.check_fits(text, names.prompt)
        layout = OutputFormat.after(text, conversation, service.template)
        grammar, field = layout.grammar(form, service.tokenizer)
        prompt = conversation.encode(text, service.tokenizer)
        question = self.continuing([prompt], max_tokens, names._replace(grammar=field), None, service)
        return replace(
            question.with_grammar(grammar), layout=layout, continues_prompt=conversation.continue_final_message
        )

    def top_count(self) -> int | None:
        """How many alternatives each token's score lists; None if the client wants no scores."""
        return None

    def counts(self) -> tuple[int, int]:
        """The choices of each prompt, and the candidates for them."""
        return 1, 1


class ChoiceOptions(SamplingOptions):
    n: _ChoiceCount = 1
    best_of: _ChoiceCount | None = None

    def counts(self) -> tuple[int, int]:
        if self.best_of is not None and self.best_of < self.n:
            raise invalid("best_of", "it must be at least n")
        return self.n, self.best_of or self.n


def sampling_defaults(generation_config: Mapping[str, Any]) -> dict[str, float]:
    """What the model's makers recommend. As in vLLM, its `do_sample` and its lengths do not count."""
    defaults = {}
    for name in SamplingOptions.set_by_checkpoint:
        if (value := generation_config.get(name)) is not None:
            try:
                defaults[name] = getattr(SamplingOptions.model_validate({name: value}), name)
            except ValidationError as error:
                log.warning("ignoring the checkpoint's %s of %.50r: %s", name, value, error.errors()[0]["msg"])
    if defaults:
        listing = ", ".join(f"{name} {value:g}" for name, value in defaults.items())
        log.info("the checkpoint's defaults apply where a request gives none: %s", listing)
    return defaults
