"""What a master and a node say to each other over `/pd_register`.

Once both have proved the cluster token, the master sends its `MasterHello`. The node's `Registration` is answered
with `RegistrationAck`, or with a close frame that gives the reason. From then on the master sends orders, and the
node sends a `NodeReport` after each step and, as its heartbeat, while nothing happens.
"""

from dataclasses import dataclass
from itertools import takewhile
from typing import Annotated, Literal, NamedTuple, TypeAlias, get_args

from pydantic import Field, NonNegativeInt, PositiveInt

from baton_common.protocol.codec import Codec
from baton_common.protocol.sampling_params import SamplingParams
from baton_common.scheduling.slo import SloLimits
from baton_common.scheduling.step_costs import Seconds, StepCosts
from baton_common.settings import CPU_CHUNK_TOKENS, HandoffMode

REGISTER_PATH = "/pd_register"
DRAIN_PATH = "/cluster/drain"
ROLE_PATH = "/cluster/role"
SCALE_PATH = "/cluster/scale"
REFUSED_CLOSE_CODE = 4000
# A `Generate` spends at most eight bytes on a token, so this fits a context of eight million.
MAX_MESSAGE_BYTES = 64 << 20

RoleName: TypeAlias = Literal["prefill", "decode", "unified"]
Transport: TypeAlias = Literal["shm", "tcp", "nixl"]
Ability: TypeAlias = Literal[
    "logprobs", "prompt_logprobs", "grammars", "penalties", "seeds", "media", "backend_options"
]
ABILITIES: frozenset[Ability] = frozenset(get_args(Ability))


class Attempt(NamedTuple):
    """One try at continuing one token log. Whatever a node says about an older try is ignored."""

    master: str  # the master's boot id
    log: int
    number: int


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


NO_ADDRESS = Address("", 0)


@dataclass(frozen=True, slots=True)
class ModelFingerprint:
    """What must be equal on two nodes for one to continue the other's work."""

    config: str
    tokenizer: str
    weights: str
    precision: str
    backend: Annotated[str, Field(pattern=r"^[\w-]{1,64}$")] = "baton"


@dataclass(frozen=True, slots=True)
class RankInfo:
    host: str
    pid: int
    device: str
    layers: tuple[int, int]  # from, and up to
    weight_bytes: int
    kv_address: Address


class RankTime(NamedTuple):
    """Of all its steps. To wait for another rank counts as communication."""

    compute_s: Seconds
    communication_s: Seconds


class PeakMemory(NamedTuple):
    """Of the processes of a node's engine, where that is known."""

    host_bytes: NonNegativeInt | None = None
    gpu_bytes: NonNegativeInt | None = None


@dataclass(frozen=True, slots=True)
class NodeInfo:
    id: Annotated[str, Field(pattern=r"^[\w-]{1,64}$")]  # new at each boot
    role: RoleName  # until a report names another
    host: str
    pid: int
    fingerprint: ModelFingerprint
    numerics: str  # nodes that agree on this compute the same bits
    page_size: PositiveInt
    max_tokens: PositiveInt  # the longest token log that the node can hold
    max_sequences: PositiveInt
    pipeline: tuple[tuple[RankInfo, ...], ...]  # the ranks of each stage
    kv_address: Address  # where the node accepts KV, which may be `NO_ADDRESS`
    chunk_tokens: PositiveInt = CPU_CHUNK_TOKENS
    caching: bool = True
    recurrent: bool = False  # a prefix hit must end at a snapshot
    abilities: frozenset[Ability] = ABILITIES - {"backend_options"}
    backend_version: str | None = None
    start_s: Seconds = 0.0  # how long another project's engine took to start

    @property
    def moves_kv(self) -> bool:
        return self.kv_address != NO_ADDRESS


@dataclass(frozen=True, slots=True)
class PageCounts:
    total: int
    free: int
    cached: int
    held: int


@dataclass(frozen=True, slots=True)
class NodeLoad:
    pages: PageCounts
    running: int = 0  # sequences in the engine, waiting ones included
    waiting: int = 0
    transfers: int = 0
    draining: bool = False  # the node wants to leave
    # What this master's incoming transfers may take in all, the leases that they already have included.
    room_pages: int = 0
    room_sequences: int = 0
    speed: StepCosts = StepCosts()  # noqa: RUF009
    decode_s: Seconds = 0.0  # the running streams' part of a step
    backlog_s: Seconds = 0.0  # until every prompt that it has is read
    # Totals since the node's boot.
    prefill_s: Seconds = 0.0
    tokens_computed: int = 0
    prefill_tokens: int = 0  # those of them that were in chunks
    preemptions: int = 0
    tokens_drafted: int = 0
    inputs_encoded: int = 0
    rank_times: tuple[RankTime, ...] = ()
    peak_memory: PeakMemory = PeakMemory()  # noqa: RUF009


# Events: what happened to one attempt on one node.


@dataclass(frozen=True, slots=True)
class AttemptQueued:
    """The node has the order, and its load counts it from now on."""

    attempt: Attempt
    kind: Literal["queued"] = "queued"


@dataclass(frozen=True, slots=True)
class AttemptStarted:
    """The attempt has left the node's queue and is being computed."""

    attempt: Attempt
    position: int = 0  # the state before it was there already
    kind: Literal["started"] = "started"


class Logprobs(NamedTuple):
    """A token's log-probability in the model's own distribution, and the likeliest tokens there, best first."""

    logprob: float
    top: tuple[tuple[int, float], ...]


@dataclass(frozen=True, slots=True)
class Token:
    attempt: Attempt
    position: int
    token_id: int
    choice: int = 0
    logprobs: Logprobs | None = None
    from_draft: bool = False  # the token before it was guessed right, so this one took no step of its own
    kind: Literal["token"] = "token"


@dataclass(frozen=True, slots=True)
class PromptLogprobs:
    """Of the prompt's tokens from `position` on."""

    attempt: Attempt
    position: int
    entries: tuple[Logprobs, ...]
    kind: Literal["prompt_scores"] = "prompt_scores"


@dataclass(frozen=True, slots=True)
class KvStatus:
    """How a transfer stands.

    `busy` is a lack of room, which passes. `empty` means that a move found no KV, and `broken` is any other failure.
    """

    attempt: Attempt
    state: Literal["receiving", "ready", "busy", "empty", "broken"]
    size_bytes: int = 0
    transport: Transport | None = None
    kind: Literal["kv_status"] = "kv_status"


@dataclass(frozen=True, slots=True)
class AttemptFailed:
    """The attempt cannot go on, and would fare no better on another node."""

    attempt: Attempt
    reason: str
    culprit: Literal["server", "grammar", "media", "request"] = "server"
    kind: Literal["failed"] = "failed"


@dataclass(frozen=True, slots=True)
class EncoderInputWanted:
    """The node is about to encode this piece of one of the attempt's clips."""

    attempt: Attempt
    digest: str
    number: NonNegativeInt
    kind: Literal["wanted"] = "wanted"


Event: TypeAlias = Annotated[
    AttemptQueued | AttemptStarted | Token | PromptLogprobs | KvStatus | AttemptFailed | EncoderInputWanted,
    Field(discriminator="kind"),
]


# From a node to its master.


@dataclass(frozen=True, slots=True)
class Registration:
    node: NodeInfo
    load: NodeLoad
    kind: Literal["register"] = "register"


@dataclass(frozen=True, slots=True)
class NodeReport:
    load: NodeLoad
    events: tuple[Event, ...] = ()
    # The names of the pages and snapshots that have entered and left the cache. A link's first reports list them all.
    cached: tuple[str, ...] = ()
    evicted: tuple[str, ...] = ()
    role: RoleName | None = None
    kind: Literal["report"] = "report"


@dataclass(frozen=True, slots=True)
class KvProbeResult:
    """It does not come from the step loop, so it is no heartbeat."""

    node: str
    error: str | None = None
    kind: Literal["probe_result"] = "probe_result"


# From a master to a node.


@dataclass(frozen=True, slots=True)
class MasterHello:
    master: str  # the master's boot id
    kind: Literal["greeting"] = "greeting"


@dataclass(frozen=True, slots=True)
class RegistrationAck:
    heartbeat_s: float
    timeout_s: float  # a master that is silent for so long counts as dead
    kind: Literal["welcome"] = "welcome"


class CachedPrefix(NamedTuple):
    """How much of a log is in a node's cache, as far as the master knows."""

    page_size: PositiveInt
    pages: NonNegativeInt


@dataclass(frozen=True, slots=True)
class Handoff:
    """Stop after one token, and send the KV to this address."""

    address: Address
    mode: HandoffMode
    timeout_s: float
    cached_prefix: CachedPrefix | None = None  # of the receiver, if that has a cache


@dataclass(frozen=True, slots=True)
class SchedulingParams:
    limits: SloLimits = SloLimits()  # noqa: RUF009
    priority: int = 0  # the lowest goes first
    waited_s: float = 0.0  # before the order was sent


class ChoiceTokens(NamedTuple):
    """One of a prompt's answers, as far as it has got."""

    number: int
    token_ids: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class MediaItem:
    """A picture, a video or a sound in a prompt. It is encoded in pieces, each for one run of placeholders."""

    digest: Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
    starts: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)]
    input_tokens: PositiveInt

    @property
    def end(self) -> int:
        return self.starts[-1] + self.input_tokens


@dataclass(frozen=True, slots=True)
class Generate:
    """A node's one operation: add tokens to each choice until its log is `max_length` long or ends in a stop id."""

    attempt: Attempt
    prompt: tuple[int, ...]
    max_length: int
    sampling: SamplingParams
    choices: Annotated[tuple[ChoiceTokens, ...], Field(min_length=1)] = (ChoiceTokens(0),)
    stop_ids: frozenset[int] = frozenset()
    cache_salt: str = ""
    logprobs_from: PositiveInt | None = None  # the first of the prompt's positions that still needs a score
    handoff: Handoff | None = None
    scheduling: SchedulingParams = SchedulingParams()
    media_items: tuple[MediaItem, ...] = ()  # in the prompt's order
    kind: Literal["generate"] = "generate"

    @property
    def common_prefix(self) -> tuple[int, ...]:
        """What the logs of all choices begin with."""
        columns = map(set, zip(*(choice.token_ids for choice in self.choices), strict=False))
        return self.prompt + tuple(token_id for (token_id,) in takewhile(lambda ids: len(ids) == 1, columns))


@dataclass(frozen=True, slots=True)
class EncoderInput:
    """The answer to `EncoderInputWanted`: one of `baton_common.protocol.encoder_inputs`, in base 64."""

    attempt: Attempt
    digest: str
    number: int
    data: str
    kind: Literal["piece"] = "piece"


@dataclass(frozen=True, slots=True)
class DropChoice:
    """Nobody reads this choice any more, though the attempt's others go on."""

    attempt: Attempt
    choice: int
    kind: Literal["drop"] = "drop"


@dataclass(frozen=True, slots=True)
class Abort:
    """Free whatever the attempt holds. Harmless if it holds nothing."""

    attempt: Attempt
    kind: Literal["abort"] = "abort"


@dataclass(frozen=True, slots=True)
class Migrate:
    """Go on with the attempt, and meanwhile send a copy of its KV to the node that will run its successor."""

    attempt: Attempt
    successor: Attempt
    address: Address
    timeout_s: float
    kind: Literal["move"] = "move"


@dataclass(frozen=True, slots=True)
class Drain:
    """Ask every master to take its work away, and exit once they have."""

    kind: Literal["drain"] = "drain"


@dataclass(frozen=True, slots=True)
class SwitchRole:
    """Take this role, and tell every master."""

    role: RoleName
    kind: Literal["switch"] = "switch"


@dataclass(frozen=True, slots=True)
class KvProbe:
    """Try the KV port of each of that node's ranks, and answer with a `KvProbeResult`."""

    node: str
    addresses: tuple[Address, ...]
    timeout_s: float
    kind: Literal["probe"] = "probe"


Command: TypeAlias = Annotated[
    Generate | EncoderInput | DropChoice | Abort | Migrate | Drain | SwitchRole | KvProbe, Field(discriminator="kind")
]

MASTER_HELLO = Codec[MasterHello](MasterHello)
REGISTRATION = Codec[Registration](Registration)
REPORT = Codec[NodeReport | KvProbeResult](Annotated[NodeReport | KvProbeResult, Field(discriminator="kind")])
REGISTRATION_ACK = Codec[RegistrationAck](RegistrationAck)
COMMAND = Codec[Command](Command)
