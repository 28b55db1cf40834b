"""One choice's token log as the engine sees it.

The choices of a prompt begin alike, and that stem is computed once. One sequence leads, and the others
follow it, holding nothing. When the leader has computed the stem, they branch off with its state.
"""

from collections.abc import Container
from dataclasses import dataclass, field
from typing import Protocol

from llguidance import LLMatcher

from common.latency import Limits
from common.messages import Attempt, Clip, Continue
from common.prefix_hash import PageHashes
from common.sampling import Sampling
from model_engine.cache.block_table import BlockTable
from model_engine.steering import Rule, rules_of


class Gate(Protocol):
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
    sampling: Sampling
    stop_ids: frozenset[int]
    rules: list[Rule]
    stem_tokens: int
    cache_salt: str
    hashes: PageHashes
    limits: Limits
    priority: int
    asked_at: float
    clips: tuple[Clip, ...]
    gates: list[Gate] = field(default_factory=list)
    followers: list["Sequence"] = field(default_factory=list)
    unscored: range = range(0)  # the prompt's positions that still need a score
    table: BlockTable | None = None
    # The one progress counter: how many positions have their state in the table, whoever computed them.
    computed: int = 0
    in_flight: int = 0  # the positions after those, in steps that have begun
    started: bool = False

    @classmethod
    def of(cls, order: Continue, matcher: LLMatcher | None = None, now: float = 0.0) -> "Sequence":
        """The leader of the order's choices. One that hands off ends after one token."""
        stem_tokens = len(order.stem)
        leader, *followers = (
            cls(
                attempt=order.attempt,
                choice=choice.number,
                token_ids=[*order.prompt, *choice.token_ids],
                prompt_tokens=len(order.prompt),
                max_length=order.max_length if order.handoff is None else stem_tokens + 1,
                sampling=order.sampling,
                stop_ids=order.stop_ids,
                rules=rules,
                stem_tokens=stem_tokens,
                cache_salt=order.cache_salt,
                hashes=PageHashes(order.cache_salt, order.clips),
                limits=order.urgency.limits,
                priority=order.urgency.priority,
                asked_at=now - order.urgency.waited_s,
                clips=order.clips,
            )
            for choice, rules in zip(order.choices, rules_of(order, matcher), strict=True)
        )
        leader.followers = followers
        if order.score_from is not None:
            leader.unscored = range(order.score_from, len(order.prompt))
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
        return self.stem_tokens if self.followers else len(self.token_ids)

    @property
    def width(self) -> int:
        """How many tables it and its followers will hold. One that ends with the token after the stem needs none."""
        return 1 + len(self.followers) if self.max_length > self.stem_tokens + 1 else 1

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
    def clips_end(self) -> int:
        return self.clips[-1].end if self.clips else 0

    @property
    def ended(self) -> bool:
        length = len(self.token_ids)
        return length >= self.max_length or (length > self.prompt_tokens and self.token_ids[-1] in self.stop_ids)

    def end_at_next_token(self) -> None:
        self.max_length = len(self.token_ids) + 1
