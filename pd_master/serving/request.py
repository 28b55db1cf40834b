"""The one request type, and the one kind of event that answers it. Every HTTP dialect translates to these."""

from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, TypeAlias

from baton_common.protocol.messages import Logprobs
from baton_common.protocol.sampling_params import SamplingParams
from pd_master.chat.output_format import OutputFormat
from pd_master.chat.tool_call_parser import ToolCall
from pd_master.serving.prompt import Prompt

FinishReason: TypeAlias = Literal["stop", "length", "tool_calls"]


class FieldNames(NamedTuple):
    """What the client called these, for errors."""

    prompt: str = "prompt"
    max_tokens: str = "max_tokens"
    grammar: str = ""


@dataclass(frozen=True)
class GenerationRequest:
    prompts: list[Prompt]
    max_tokens: int | None  # None takes all the context that is left
    sampling: SamplingParams
    seeded: bool = True  # if not, each prompt gets a random seed
    choices: int = 1  # for each prompt
    candidates: int = 1  # how many answers are written, of which the choices are the likeliest
    stop_strings: tuple[str, ...] = ()
    stop_ids: frozenset[int] = frozenset()
    ignore_eos: bool = False
    cache_salt: str = ""
    priority: int = 0
    skip_special_tokens: bool = True
    continues_prompt: bool = True  # the answer is more of the prompt's text, and not a new message
    layout: OutputFormat = field(default_factory=OutputFormat)
    names: FieldNames = field(default_factory=FieldNames)

    def with_grammar(self, grammar: str | None) -> "GenerationRequest":
        return replace(self, sampling=replace(self.sampling, grammar=grammar))


class TokenLogprobs(NamedTuple):
    token_id: int
    logprobs: Logprobs | None  # a prompt's first token has none
    offset: int  # where it starts in the choice's text


@dataclass(slots=True)
class Delta:
    """More of one choice. Its text may lag its tokens, while a character, a stop string or a call is unfinished."""

    index: int  # counts through the choices of the first prompt, then those of the next
    text: str
    token_ids: list[int]  # those that were sampled: none in an echo
    scored: list[TokenLogprobs]
    finish_reason: FinishReason | None = None
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    node_ids: list[str] = field(default_factory=list)  # which node made each token


DeltaBatches: TypeAlias = AsyncIterator[list[Delta]]  # the deltas that are ready at one time come together


def by_choice(deltas: Iterable[Delta]) -> list[list[Delta]]:
    choices: dict[int, list[Delta]] = {}
    for delta in deltas:
        choices.setdefault(delta.index, []).append(delta)
    return [choices[index] for index in sorted(choices)]


def fold(deltas: list[Delta]) -> Delta:
    """One choice's deltas as one."""
    return Delta(
        index=deltas[0].index,
        text="".join(delta.text for delta in deltas),
        token_ids=[token_id for delta in deltas for token_id in delta.token_ids],
        scored=[token for delta in deltas for token in delta.scored],
        finish_reason=deltas[-1].finish_reason,
        reasoning="".join(delta.reasoning for delta in deltas),
        calls=[call for delta in deltas for call in delta.calls],
        node_ids=[node_id for delta in deltas for node_id in delta.node_ids],
    )
