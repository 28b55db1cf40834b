"""The sampling fields, which every route has."""

from dataclasses import replace
from typing import Annotated, Any

from pydantic import AliasChoices, BeforeValidator, Field, NonNegativeInt

from common.sampling import Sampling
from pd_master.abilities import BackendOptions
from pd_master.api.dialects.unsupported import Options
from pd_master.chat.conversation import Conversation
from pd_master.chat.layout import Layout
from pd_master.errors import invalid
from pd_master.grammar.forms import Form
from pd_master.prompt import Prompt
from pd_master.question import FieldNames, Question
from pd_master.service import Service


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


class SamplingOptions(Options):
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

    def continuing(
        self, prompts: list[Prompt], max_tokens: int | None, names: FieldNames, form: Form | None
    ) -> Question:
        sampling = Sampling(
            temperature=self.temperature if self.do_sample else 0.0,
            top_k=self.top_k if 0 < self.top_k < 2**31 else 0,
            top_p=self.top_p,
            seed=(self.seed or 0) % 2**64,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=tuple(self.logit_bias.items()),
            grammar=form.grammar if form else None,
            min_tokens=self.min_tokens,
            top_logprobs=self.top_count(),
            backend_options=BackendOptions.encode(self.backend_options),
        )
        choices, candidates = self.counts()
        return Question(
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
        self, conversation: Conversation, max_tokens: int | None, names: FieldNames, form: Form | None, service: Service
    ) -> Question:
        text = conversation.render(service.template)
        layout = Layout.after(text, conversation, service.template)
        grammar, field = layout.grammar(form, service.tokenizer)
        prompt = conversation.encode(text, service.tokenizer)
        question = self.continuing([prompt], max_tokens, names._replace(grammar=field), None)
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
