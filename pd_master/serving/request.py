"""The request type that every HTTP dialect translates to, and the deltas that it gets back."""

import hashlib
from collections.abc import AsyncIterator, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, TypeAlias

from baton_common.protocol.messages import Logprobs, NodeInfo
from baton_common.protocol.sampling_params import SamplingParams
from pd_master.chat.output_format import OutputFormat
from pd_master.chat.reply_parser import ToolCall, join_parts
from pd_master.text.tokenizer import TokenizedPrompt

FinishReason: TypeAlias = Literal["stop", "length", "tool_calls"]


class ClientFieldNames(NamedTuple):
    """The names that these fields have in the client's dialect, so that an error can point to the right one."""

    prompt: str = "prompt"
    grammar: str = ""


class HeldOutput(NamedTuple):
    """The tokens of one choice that a node has kept from an earlier master's stream."""

    token_ids: tuple[int, ...]
    node: NodeInfo


@dataclass(frozen=True)
class GenerationRequest:
    prompts: list[TokenizedPrompt]
    max_tokens: int | None  # None takes all the context that is left
    sampling: SamplingParams
    seeded: bool = True  # if not, each prompt gets a seed from the nonce
    n: int = 1  # choices for each prompt
    best_of: int = 1  # sequences generated for each prompt, of which the likeliest `n` become its choices
    stop_strings: tuple[str, ...] = ()
    stop_ids: frozenset[int] = frozenset()
    ignore_eos: bool = False
    cache_salt: str = ""
    adapter: int = 0
    priority: int = 0
    skip_special_tokens: bool = True
    continues_prompt: bool = True  # the output extends the prompt's text, rather than starting a new message
    output_format: OutputFormat | None = None  # None for plain text, in which no markup is looked for
    streamed: bool = False
    field_names: ClientFieldNames = field(default_factory=ClientFieldNames)
    nonce: str = ""  # all that is random in the reply derives from this, so that another master can repeat it
    stream_key: str = ""  # if it is set, nodes hold the output under it
    held_outputs: Mapping[int, HeldOutput] = field(default_factory=dict)  # by choice; generation continues after them

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.best_of

    def random_bytes(self, purpose: str, size_bytes: int) -> bytes:
        return hashlib.shake_128(f"{self.nonce} {purpose}".encode()).digest(size_bytes)

    def with_grammar(self, grammar: str | None) -> "GenerationRequest":
        return replace(self, sampling=replace(self.sampling, grammar=grammar))


class TokenLogprobs(NamedTuple):
    token_id: int
    logprobs: Logprobs | None  # a prompt's first token has none
    offset: int  # where the token starts in the choice's text


@dataclass(slots=True)
class Delta:
    """New output of one choice. The text lags the tokens while a character, stop string or markup is unfinished."""

    index: int  # counts through the choices of the first prompt, then those of the next
    text: str
    token_ids: list[int]  # only sampled tokens, so an echoed prompt has none
    logprobs: list[TokenLogprobs]
    finish_reason: FinishReason | None = None
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)  # in a stream, parts of calls
    node_ids: list[str] = field(default_factory=list)  # which node made each token
    stop_string: str | None = None  # the one that ended the choice


DeltaBatches: TypeAlias = AsyncIterator[list[Delta]]  # a batch holds the deltas that were ready at the same time


def by_choice(deltas: Iterable[Delta]) -> list[list[Delta]]:
    choices: dict[int, list[Delta]] = {}
    for delta in deltas:
        choices.setdefault(delta.index, []).append(delta)
    return [choices[index] for index in sorted(choices)]


def merge_deltas(deltas: list[Delta]) -> Delta:
    """Joins the deltas of one choice into one."""
    return Delta(
        index=deltas[0].index,
        text="".join(delta.text for delta in deltas),
        token_ids=[token_id for delta in deltas for token_id in delta.token_ids],
        logprobs=[token for delta in deltas for token in delta.logprobs],
        finish_reason=deltas[-1].finish_reason,
        reasoning="".join(delta.reasoning for delta in deltas),
        tool_calls=join_parts(part for delta in deltas for part in delta.tool_calls),
        node_ids=[node_id for delta in deltas for node_id in delta.node_ids],
    )
