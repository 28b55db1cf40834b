"""One choice of a request, as the engine sees it.

The choices of a request (`n` > 1) begin alike, and their common prefix is computed once. One sequence, the parent,
computes it while its siblings hold nothing. Then the siblings fork: they share its full pages and go their own ways.
"""

from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import Protocol

from llguidance import LLMatcher

from baton_common.protocol.messages import Attempt, GenerateCommand, MediaItem
from baton_common.protocol.prefix_hash import PageHashes, kv_salt
from baton_common.protocol.sampling_params import SamplingParams
from baton_common.scheduling.slo import SloLimits
from model_engine.backends.batch import SequenceInputs
from model_engine.cache.block_manager import BlockTable
from model_engine.sampling.logits_processors import LogitsProcessor, logits_processors


class SequenceGate(Protocol):
    """Something besides pages that a sequence must wait for, such as the encoder or a decode node's grant."""

    @property
    def is_open(self) -> bool:
        """Whether the sequence may be computed."""

    def admits(self, ahead: Container["Sequence"]) -> bool:
        """Whether the sequence may take its pages now, given the prefills that are `ahead` of it."""

    def on_admitted(self, table: BlockTable) -> None: ...


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    attempt: Attempt
    choice: int
    token_ids: list[int]
    prompt_tokens: int
    max_length: int
    sampling: SamplingParams
    stop_ids: frozenset[int]
    logits_processor: LogitsProcessor | None
    common_tokens: int
    cache_salt: str  # the client's
    limits: SloLimits
    priority: int
    arrived_at: float
    inputs: SequenceInputs
    handed_over_at: float | None  # when another node gave its last token; None after its first step here
    hashes: PageHashes = field(init=False)
    gates: list[SequenceGate] = field(default_factory=list)
    siblings: list["Sequence"] = field(default_factory=list)
    pending_logprobs: range = range(0)  # the prompt positions that still need a logprob
    table: BlockTable | None = None
    # The one progress counter: how many positions have their state in the table, whoever computed them.
    computed: int = 0
    in_flight: int = 0  # the positions after those that are in unfinished micro-batches
    started: bool = False
    is_loading: bool = False  # its next pages may be on their way from a KV tier
    is_rolled_back: bool = False  # its recurrent state has lost its last step's tokens, to undo a wrong draft
    offset: int = 0  # the positions before its first token, which only an MTP head's shadow may leave out

    def __post_init__(self) -> None:
        self.hashes = PageHashes(self.kv_salt, self.media_items)

    @classmethod
    def of(cls, request: GenerateCommand, matcher: LLMatcher | None = None, now: float = 0.0) -> "Sequence":
        """Returns the parent of the request's choices. If the request is a handoff, they end after one token."""
        common_tokens = len(request.common_prefix)
        parent, *siblings = (
            cls(
                attempt=request.attempt,
                choice=choice.number,
                token_ids=[*request.prompt, *choice.token_ids],
                prompt_tokens=len(request.prompt),
                max_length=request.max_length if request.handoff is None else common_tokens + 1,
                sampling=request.sampling,
                stop_ids=request.stop_ids,
                logits_processor=processor,
                common_tokens=common_tokens,
                cache_salt=request.cache_salt,
                limits=request.scheduling.limits,
                priority=request.scheduling.priority,
                arrived_at=now - request.scheduling.waited_s,
                inputs=SequenceInputs(request.adapter, request.media_items),
                handed_over_at=now - request.scheduling.silent_s if choice.token_ids else None,
            )
            for choice, processor in zip(request.choices, logits_processors(request, matcher), strict=True)
        )
        parent.siblings = siblings
        if request.logprobs_from is not None:
            parent.pending_logprobs = range(request.logprobs_from, len(request.prompt))
        return parent

    @property
    def kv_salt(self) -> str:
        return kv_salt(self.cache_salt, self.inputs.adapter, long_rope=self.inputs.rope_offset > 0)

    @property
    def media_items(self) -> tuple[MediaItem, ...]:
        return self.inputs.media_items

    @property
    def uncomputed(self) -> int:
        return self.target_length - self.computed

    @property
    def is_decoding(self) -> bool:
        return self.uncomputed == 1 or self.is_rolled_back

    @property
    def scheduled(self) -> int:
        return self.computed + self.in_flight

    @property
    def target_length(self) -> int:
        """How far to compute. A parent stops at the common prefix, since recurrent state cannot be rewound to fork."""
        return self.common_tokens if self.siblings else len(self.token_ids)

    @property
    def width(self) -> int:
        """How many block tables it and its siblings will hold. Siblings that end with their next token need none."""
        return 1 + len(self.siblings) if self.max_length > self.common_tokens + 1 else 1

    @property
    def has_output(self) -> bool:
        """Whether it has output tokens, so that its client now waits for the next one and not for the first."""
        return len(self.token_ids) > self.prompt_tokens

    @property
    def due_at(self) -> float:
        return self.arrived_at + self.limits.ttft_s

    @property
    def gates_open(self) -> bool:
        return not self.gates or all(gate.is_open for gate in self.gates)

    @property
    def is_ready(self) -> bool:
        return not self.is_loading and self.gates_open

    @property
    def media_end(self) -> int:
        return self.media_items[-1].end if self.media_items else 0

    @property
    def ended(self) -> bool:
        length = len(self.token_ids)
        return length >= self.max_length or (length > self.prompt_tokens and self.token_ids[-1] in self.stop_ids)

    def end_at_next_token(self) -> None:
        self.max_length = len(self.token_ids) + 1

    def chunk_stop(self, stop: int) -> int:
        """Where a chunk can end that should end at `stop`: an image that attends to all of itself is not divided."""
        for item in self.media_items:
            for start in item.starts if item.bidirectional else ():
                if start < stop < start + item.input_tokens:
                    return start if start > self.scheduled else start + item.input_tokens
        return stop

    def outgrows(self, short_context: int | None) -> bool:
        """With LongRoPE, all of a sequence's keys turn at other frequencies once it outgrows the short context."""
        return short_context is not None and not self.inputs.rope_offset and self.target_length > short_context

    def choose_rope(self, short_context: int | None) -> None:
        """Switches it and its siblings to the long frequencies if it must. It may hold no KV."""
        if short_context and self.outgrows(short_context):
            assert self.table is None
            for each in (self, *self.siblings):
                each.inputs = replace(each.inputs, rope_offset=short_context)
                each.hashes = PageHashes(each.kv_salt, each.media_items)
