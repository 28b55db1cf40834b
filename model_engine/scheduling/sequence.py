"""One choice's token log as the engine sees it.

The choices of a prompt begin alike, and that stem is computed once. One sequence leads, and the others
follow it, holding nothing. When the leader has computed the stem, they branch off with its state.
"""

from collections.abc import Container
from dataclasses import dataclass, field
from typing import Protocol

from llguidance import LLMatcher

from baton_common.protocol.messages import Attempt, Generate, MediaItem
from baton_common.protocol.prefix_hash import PageHashes
from baton_common.protocol.sampling_params import SamplingParams
from baton_common.scheduling.slo import SloLimits
from model_engine.cache.block_manager import BlockTable
from model_engine.sampling.logits_processors import LogitsProcessor, logits_processors


class SchedulingGate(Protocol):
    """Something besides pages that a sequence must wait for."""

    @property
    def is_open(self) -> bool:
        """Whether it may be computed."""

    def admits(self, ahead: Container["Sequence"]) -> bool:
        """Whether it may take its pages now, given those that are read before it."""

    def enter(self, table: BlockTable) -> None: ...


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    attempt: Attempt
    choice: int
    token_ids: list[int]
    prompt_tokens: int
    max_length: int
    sampling: SamplingParams
    stop_ids: frozenset[int]
    logits_processors: list[LogitsProcessor]
    common_tokens: int
    cache_salt: str
    hashes: PageHashes
    limits: SloLimits
    priority: int
    asked_at: float
    media_items: tuple[MediaItem, ...]
    gates: list[SchedulingGate] = field(default_factory=list)
    followers: list["Sequence"] = field(default_factory=list)
    pending_logprobs: range = range(0)  # the prompt's positions that still need a score
    table: BlockTable | None = None
    # The one progress counter: how many positions have their state in the table, whoever computed them.
    computed: int = 0
    in_flight: int = 0  # the positions after those, in steps that have begun
    started: bool = False

    @classmethod
    def of(cls, command: Generate, matcher: LLMatcher | None = None, now: float = 0.0) -> "Sequence":
        """The leader of the order's choices. One that hands off ends after one token."""
        common_tokens = len(command.common_prefix)
        leader, *followers = (
            cls(
                attempt=command.attempt,
                choice=choice.number,
                token_ids=[*command.prompt, *choice.token_ids],
                prompt_tokens=len(command.prompt),
                max_length=command.max_length if command.handoff is None else common_tokens + 1,
                sampling=command.sampling,
                stop_ids=command.stop_ids,
                logits_processors=processors,
                common_tokens=common_tokens,
                cache_salt=command.cache_salt,
                hashes=PageHashes(command.cache_salt, command.media_items),
                limits=command.scheduling.limits,
                priority=command.scheduling.priority,
                asked_at=now - command.scheduling.waited_s,
                media_items=command.media_items,
            )
            for choice, processors in zip(command.choices, logits_processors(command, matcher), strict=True)
        )
        leader.followers = followers
        if command.logprobs_from is not None:
            leader.pending_logprobs = range(command.logprobs_from, len(command.prompt))
        return leader

    @property
    def uncomputed(self) -> int:
        return self.goal - self.computed

    @property
    def planned(self) -> int:
        return self.computed + self.in_flight

    @property
    def goal(self) -> int:
        """How far it may be computed in one go: a slot's state cannot be rewound for the followers."""
        return self.common_tokens if self.followers else len(self.token_ids)

    @property
    def width(self) -> int:
        """How many tables it and its followers will hold. One that ends with the token after the stem needs none."""
        return 1 + len(self.followers) if self.max_length > self.common_tokens + 1 else 1

    @property
    def resumes(self) -> bool:
        """Whether a client has seen the start of its answer, and now waits for the rest."""
        return len(self.token_ids) > self.prompt_tokens

    @property
    def due_at(self) -> float:
        return self.asked_at + self.limits.ttft_s

    @property
    def cleared(self) -> bool:
        return not self.gates or all(gate.is_open for gate in self.gates)

    @property
    def media_end(self) -> int:
        return self.media_items[-1].end if self.media_items else 0

    @property
    def ended(self) -> bool:
        length = len(self.token_ids)
        return length >= self.max_length or (length > self.prompt_tokens and self.token_ids[-1] in self.stop_ids)

    def end_at_next_token(self) -> None:
        self.max_length = len(self.token_ids) + 1
