"""What the dispatcher wants done. It does nothing itself."""

from dataclasses import dataclass
from typing import TypeAlias

from common.messages import Order, PromptScores, Token, Transport
from pd_master.errors import RequestError
from pd_master.generation import Generation
from pd_master.registry import Member


@dataclass(frozen=True, slots=True)
class Send:
    member: Member
    order: Order


@dataclass(frozen=True, slots=True)
class Disconnect:
    member: Member


@dataclass(slots=True)  # a frozen one is slower to make, and there is one for each token
class Deliver:
    """The generation's next token or scores, or the error that ends it."""

    generation: Generation
    item: Token | PromptScores | RequestError
    node_id: str = ""  # of the node that made the token


# The rest are only counted or logged.


@dataclass(frozen=True, slots=True)
class Transferred:
    size_bytes: int
    transport: Transport | None  # none if the receiver had it all


@dataclass(frozen=True, slots=True)
class FailedOver:
    pass


@dataclass(frozen=True, slots=True)
class Moved:
    pass


@dataclass(frozen=True, slots=True)
class HandoffBroke:
    target: Member


@dataclass(frozen=True, slots=True)
class PrefilledLocally:
    pass


@dataclass(frozen=True, slots=True)
class Switched:
    member: Member


@dataclass(frozen=True, slots=True)
class KvUnreachable:
    source: Member
    target: Member
    reason: str


@dataclass(frozen=True, slots=True)
class KvReachable:
    source: Member
    target: Member


Fact: TypeAlias = (
    Transferred | FailedOver | Moved | HandoffBroke | PrefilledLocally | Switched | KvUnreachable | KvReachable
)
Action: TypeAlias = Send | Disconnect | Deliver | Fact
