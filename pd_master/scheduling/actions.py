"""The actions that the dispatcher returns. It does no I/O, so its caller carries them out."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from baton_common.protocol.messages import Command, PooledVectors, PromptLogprobs, SampledToken, Transport
from pd_master.cluster.registry import NodeRecord
from pd_master.errors import RequestError
from pd_master.scheduling.generation import DispatchState

CopyPurpose: TypeAlias = Literal["pull", "replica"]


@dataclass(frozen=True, slots=True)
class SendToNode:
    node: NodeRecord
    command: Command


@dataclass(frozen=True, slots=True)
class DisconnectNode:
    node: NodeRecord


@dataclass(slots=True)  # not frozen, since that is slower to construct and there is one for each token
class DeliverOutput:
    """Gives the client a generation's next token, prompt logprobs or vectors, or the error that ends it."""

    generation: DispatchState
    item: SampledToken | PromptLogprobs | PooledVectors | RequestError
    node_id: str = ""  # the node that sampled the token


# The remaining actions are observations, which the caller only counts or logs.


@dataclass(frozen=True, slots=True)
class TransferObserved:
    size_bytes: int
    transport: Transport | None  # None if the receiver had all the KV cached


@dataclass(frozen=True, slots=True)
class PrefixCopyObserved:
    """Cached pages went to another node's prefix cache."""

    purpose: CopyPurpose
    size_bytes: int


@dataclass(frozen=True, slots=True)
class FailoverObserved:
    """A generation was requeued because one of its nodes was lost."""


@dataclass(frozen=True, slots=True)
class MigrationObserved:
    """A running generation went to another node together with its KV."""


@dataclass(frozen=True, slots=True)
class HandoffBreakObserved:
    target: NodeRecord


@dataclass(frozen=True, slots=True)
class LocalPrefillObserved:
    """A decode node was given a prompt to prefill itself, with no handoff."""


@dataclass(frozen=True, slots=True)
class RoleSwitchObserved:
    node: NodeRecord


@dataclass(frozen=True, slots=True)
class KvPathDownEvent:
    source: NodeRecord
    target: NodeRecord
    reason: str


@dataclass(frozen=True, slots=True)
class KvPathUpEvent:
    source: NodeRecord
    target: NodeRecord


Observation: TypeAlias = (
    TransferObserved
    | PrefixCopyObserved
    | FailoverObserved
    | MigrationObserved
    | HandoffBreakObserved
    | LocalPrefillObserved
    | RoleSwitchObserved
    | KvPathDownEvent
    | KvPathUpEvent
)
Action: TypeAlias = SendToNode | DisconnectNode | DeliverOutput | Observation
