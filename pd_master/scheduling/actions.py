"""What the dispatcher wants done. It does nothing itself."""

from dataclasses import dataclass
from typing import TypeAlias

from baton_common.protocol.messages import Command, PromptLogprobs, Token, Transport
from pd_master.cluster.registry import NodeRecord
from pd_master.errors import RequestError
from pd_master.scheduling.generation import Generation


@dataclass(frozen=True, slots=True)
class SendCommand:
    node: NodeRecord
    command: Command


@dataclass(frozen=True, slots=True)
class DisconnectNode:
    node: NodeRecord


@dataclass(slots=True)  # a frozen one is slower to make, and there is one for each token
class DeliverOutput:
    """The generation's next token or scores, or the error that ends it."""

    generation: Generation
    item: Token | PromptLogprobs | RequestError
    node_id: str = ""  # of the node that made the token


# The rest are only counted or logged.


@dataclass(frozen=True, slots=True)
class KvTransferred:
    size_bytes: int
    transport: Transport | None  # none if the receiver had it all


@dataclass(frozen=True, slots=True)
class FailedOver:
    pass


@dataclass(frozen=True, slots=True)
class Migrated:
    pass


@dataclass(frozen=True, slots=True)
class HandoffBroke:
    target: NodeRecord


@dataclass(frozen=True, slots=True)
class PrefilledLocally:
    pass


@dataclass(frozen=True, slots=True)
class RoleSwitched:
    node: NodeRecord


@dataclass(frozen=True, slots=True)
class KvUnreachable:
    source: NodeRecord
    target: NodeRecord
    reason: str


@dataclass(frozen=True, slots=True)
class KvReachable:
    source: NodeRecord
    target: NodeRecord


Fact: TypeAlias = (
    KvTransferred | FailedOver | Migrated | HandoffBroke | PrefilledLocally | RoleSwitched | KvUnreachable | KvReachable
)
Action: TypeAlias = SendCommand | DisconnectNode | DeliverOutput | Fact
