"""The messages between a master and a node, over the WebSocket at `/pd_register`.

Both prove the cluster token, and a node on another host then starts TLS. The master sends its `MasterHello`, and
answers the node's `Registration` with `RegistrationAck`, or with a close frame that gives the reason.
From then on the master sends `Command`s, and the node sends a `NodeReport` with its `Event`s after each step and, as
its heartbeat, while nothing happens.

A *token log* is a prompt and its output tokens so far. The master keeps it, so that any node can continue it.
"""

from dataclasses import dataclass
from enum import IntEnum
from itertools import takewhile
from typing import Annotated, Literal, NamedTuple, TypeAlias, get_args

from pydantic import Field, NonNegativeInt, PositiveInt

from baton_common.protocol.codec import MessageCodec
from baton_common.protocol.sampling_params import SamplingParams
from baton_common.scheduling.slo import PRIOR_SPREAD, SloLimits
from baton_common.scheduling.step_costs import Seconds, StepCosts
from baton_common.settings import CPU_CHUNK_TOKENS, HandoffMode

REGISTER_PATH = "/pd_register"
WITH_TLS = b" tls"  # follows a node's answer to the challenge, and the purpose that it has signed, to ask for TLS
DRAIN_PATH = "/cluster/drain"
ROLE_PATH = "/cluster/role"
SCALE_PATH = "/cluster/scale"
UPDATE_PATH = "/cluster/update"
REFUSED_CLOSE_CODE = 4000
# A `GenerateCommand` spends at most eight bytes on a token, so this fits a context of eight million.
MAX_MESSAGE_BYTES = 64 << 20
MAX_POOLED_TEXTS = 128  # in one `PoolCommand`, so that the vectors of a step fit in a message
MAX_STORED_NAMES = 200_000  # how many entries of its KV tiers a node tells its masters of

RoleName: TypeAlias = Literal["prefill", "decode", "unified"]
# Whose code computes the model. `transformers` has the decoders that Baton has no file for, and is not bit-exact.
Implementation: TypeAlias = Literal["baton", "transformers"]
Transport: TypeAlias = Literal["cuda-ipc", "shm", "tcp", "nixl"]
# The features of a request that an external engine may lack. A request that needs one is refused if any node does.
Capability = Literal["logprobs", "prompt_logprobs", "grammars", "penalties", "seeds", "media", "backend_options"]
CAPABILITIES: frozenset[Capability] = frozenset(get_args(Capability))


class Attempt(NamedTuple):
    """One try at continuing one token log. Whatever a node says about an older try is ignored."""

    master: str  # the master's boot id
    log_id: int  # the token log's id on that master
    number: int  # higher for each later try, as after a failover


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


NO_ADDRESS = Address("", 0)


@dataclass(frozen=True, slots=True)
class ModelFingerprint:
    """What must be equal on two nodes for one to continue the other's work. The first three are digests."""

    config: str
    tokenizer: str
    weights: str
    precision: str
    backend: Annotated[str, Field(pattern=r"^[\w-]{1,64}$")] = "baton"
    kv_dtype: str = "float16"
    adapters: tuple[str, ...] = ()  # the names of the LoRA adapters, whose files count in the digest of the weights


@dataclass(frozen=True, slots=True)
class AddedModel:
    """A model beside the master's own: its name in the API, and where the master finds its config and tokenizer."""

    name: Annotated[str, Field(min_length=1, max_length=1024)]
    model: str
    revision: str | None = None
    tokenizer: str | None = None
    max_model_len: PositiveInt | None = None
    lora_modules: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class RankProcessInfo:
    host: str
    pid: int
    device: str
    layers: tuple[int, int]  # its first layer, and the one after its last
    weight_bytes: int
    kv_address: Address


class RankTimeTotals(NamedTuple):
    """One rank's time, summed over all its steps. Waiting for another rank counts as communication."""

    compute_s: Seconds
    communication_s: Seconds


class PeakMemory(NamedTuple):
    """The most memory that the processes of a node's engine have held. None means unknown."""

    host_bytes: NonNegativeInt | None = None
    gpu_bytes: NonNegativeInt | None = None


@dataclass(frozen=True, slots=True)
class NodeInfo:
    id: Annotated[str, Field(pattern=r"^[\w-]{1,64}$")]  # new at each boot
    role: RoleName  # at registration; a later `NodeReport` may name another
    host: str
    pid: int
    fingerprint: ModelFingerprint
    numerics: str  # the numerics class: nodes of one class compute bit-identical results
    page_size: PositiveInt
    max_tokens: PositiveInt  # the longest token log that the node can hold
    max_sequences: PositiveInt
    pipeline: tuple[tuple[RankProcessInfo, ...], ...]  # the ranks of each stage
    kv_address: Address  # where the node accepts KV, or `NO_ADDRESS` if it transfers none
    chunk_tokens: PositiveInt = CPU_CHUNK_TOKENS  # the most prompt tokens that it prefills in one step
    caching: bool = True  # whether it has a prefix cache
    recurrent: bool = False  # the model has recurrent layers, so a prefix hit must end at a snapshot of their state
    sliding_window: PositiveInt | None = (
        None  # if some layers have one, a prefix hit needs their pages of the window too
    )
    implementation: Implementation = "baton"
    capabilities: frozenset[Capability] = CAPABILITIES - {"backend_options"}
    backend_version: str | None = None
    start_s: Seconds = 0.0  # how long an external engine took to start
    added_model: AddedModel | None = None  # None if it serves the master's own
    weights_version: NonNegativeInt = 0  # a model's nodes must have the same weights, unless this differs
    core_group: str | None = None  # nodes with the same one divide their cores, or their GPU, as each needs them

    @property
    def is_exact(self) -> bool:
        """Whether it samples the same tokens again, whatever else it computes at the time."""
        return self.numerics.startswith("cpu")

    @property
    def transfers_kv(self) -> bool:
        return self.kv_address != NO_ADDRESS


@dataclass(frozen=True, slots=True)
class PageCounts:
    total: int
    free: int
    cached: int  # only the prefix cache keeps these, so they can be evicted
    held: int  # in use by sequences or KV transfers


@dataclass(frozen=True, slots=True)
class NodeLoad:
    pages: PageCounts
    running: int = 0  # sequences in the engine, waiting ones included
    waiting: int = 0
    transfers: int = 0  # KV transfers in progress
    draining: bool = False  # the node wants to leave
    # The capacity for this master's incoming KV transfers, including the leases that they already hold.
    room_pages: int = 0
    room_sequences: int = 0
    costs: StepCosts = StepCosts()  # noqa: RUF009  # as the node has measured them
    spread: Annotated[float, Field(ge=1, le=10)] = PRIOR_SPREAD
    decode_s: Seconds = 0.0  # the part of a step that decoding the running streams takes
    arriving_s: Seconds = 0.0  # what the streams whose KV is on its way will add to that
    backlog_s: Seconds = 0.0  # the estimated time to prefill every prompt that the node has
    late_s: Seconds = 0.0  # the part of that for prompts which will miss the TTFT SLO, and which a new one overtakes
    # The rest are totals since the node's boot.
    prefill_s: Seconds = 0.0
    tokens_computed: int = 0  # by prefill and decode together
    prefill_tokens: int = 0
    preemptions: int = 0
    tokens_drafted: int = 0  # by speculative decoding, whether accepted or not
    drafting_s: Seconds = 0.0  # the time that a draft model or an MTP head has taken
    tokens_loaded: int = 0  # from host memory or disk
    inputs_encoded: int = 0  # image tiles and audio spectrograms
    rank_times: tuple[RankTimeTotals, ...] = ()
    peak_memory: PeakMemory = PeakMemory()  # noqa: RUF009
    window_pages: PageCounts | None = None  # the pool of the layers that have a sliding window

    @property
    def fullest_pool(self) -> PageCounts:
        return max(self.pages, self.window_pages or self.pages, key=lambda pool: pool.held / max(1, pool.total))


# Events: what happened to one attempt on one node.


@dataclass(frozen=True, slots=True)
class AttemptQueued:
    """The node has received the `GenerateCommand`, and its load counts it from now on."""

    attempt: Attempt
    kind: Literal["queued"] = "queued"


@dataclass(frozen=True, slots=True)
class AttemptStarted:
    """The attempt has left the node's queue and is being computed."""

    attempt: Attempt
    position: int = 0  # where computing starts: the node already had the KV before this position
    kind: Literal["started"] = "started"


class Logprobs(NamedTuple):
    """A token's log-probability in the model's own distribution, and the likeliest tokens there, best first."""

    logprob: float
    top: tuple[tuple[int, float], ...]


@dataclass(frozen=True, slots=True)
class SampledToken:
    attempt: Attempt
    position: int  # in the token log, counting the prompt
    token_id: int
    choice: int = 0
    logprobs: Logprobs | None = None
    from_draft: bool = False  # the token before it was an accepted draft token, so this one took no step of its own
    kind: Literal["token"] = "token"


@dataclass(frozen=True, slots=True)
class PromptLogprobs:
    """The logprobs of some of the prompt's tokens, from `position` on."""

    attempt: Attempt
    position: int
    entries: tuple[Logprobs, ...]
    kind: Literal["prompt_logprobs"] = "prompt_logprobs"


@dataclass(frozen=True, slots=True)
class PooledVectors:
    """The answer to a `PoolCommand`: each text's vector or score, in little-endian float32 and base 64."""

    attempt: Attempt
    data: str
    kind: Literal["pooled"] = "pooled"


@dataclass(frozen=True, slots=True)
class KvTransferStatus:
    """The state of a KV transfer, in a handoff, a migration or a copy of a prefix.

    `busy`: the receiver has no room for now. `empty`: the sender has no KV to send. `broken`: any other failure.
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
    cause: Literal["server", "grammar", "media", "request"] = "server"  # what is at fault
    kind: Literal["failed"] = "failed"


@dataclass(frozen=True, slots=True)
class EncoderInputWanted:
    """Asks the master for an `EncoderInput`, which the node is about to encode."""

    attempt: Attempt
    digest: str  # of the `MediaItem`
    number: NonNegativeInt  # which of that item's encoder inputs
    kind: Literal["wanted"] = "wanted"


Event: TypeAlias = Annotated[
    AttemptQueued
    | AttemptStarted
    | SampledToken
    | PromptLogprobs
    | PooledVectors
    | KvTransferStatus
    | AttemptFailed
    | EncoderInputWanted,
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
    # The hashes of the pages and snapshots that entered and left the prefix cache. A link's first reports list all.
    cached: tuple[str, ...] = ()
    evicted: tuple[str, ...] = ()
    role: RoleName | None = None
    kind: Literal["report"] = "report"


@dataclass(frozen=True, slots=True)
class KvPortProbeResult:
    """The answer to a `ProbeKvPorts`. It does not come from the step loop, so it does not count as a heartbeat."""

    node: str  # the node that was probed
    error: str | None = None
    kind: Literal["probe_result"] = "probe_result"


class ResponseStage(IntEnum):
    """Of two records of one background response, the one with the later stage counts."""

    RUNNING = 1
    ENDED = 2
    CANCELLED = 3
    DELETED = 4


class HeldChoice(NamedTuple):
    """One attempt's output for one of a request's choices."""

    number: NonNegativeInt  # counts through the choices of all the request's prompts
    start: NonNegativeInt  # how many of these tokens the attempt began with
    token_ids: tuple[NonNegativeInt, ...]


@dataclass(frozen=True, slots=True)
class HeldStream:
    """The answer to a `FindStreamCommand`, which does not come from the step loop either."""

    number: int
    choices: tuple[HeldChoice, ...] = ()
    # The rest is set if the node has a `KeepResponseCommand` of that key.
    stage: ResponseStage | None = None
    response: str = ""
    body: str = ""
    runs_elsewhere: bool = False  # it came from another master, which is still linked
    kind: Literal["held"] = "held"


# From a master to a node.


@dataclass(frozen=True, slots=True)
class MasterHello:
    master: str  # the master's boot id
    kind: Literal["hello"] = "hello"


@dataclass(frozen=True, slots=True)
class RegistrationAck:
    heartbeat_s: float  # how often an idle node must report
    timeout_s: float  # a master that is silent for so long counts as dead
    kind: Literal["ack"] = "ack"


class CachedPrefix(NamedTuple):
    """How much of a token log is in a node's prefix cache, as far as the master knows."""

    page_size: PositiveInt
    pages: NonNegativeInt


@dataclass(frozen=True, slots=True)
class Handoff:
    """Tells a prefiller to stop after the first token, and to send the KV to the decoder at `address`."""

    address: Address
    mode: HandoffMode
    timeout_s: float
    cached_prefix: CachedPrefix | None = None  # what the decoder has already, if it has a prefix cache


@dataclass(frozen=True, slots=True)
class SchedulingParams:
    limits: SloLimits = SloLimits()  # noqa: RUF009
    priority: int = 0  # a lower value is more urgent
    waited_s: float = 0.0  # how long the request had waited when the command was sent
    silent_s: float = 0.0  # how long ago its latest token came


class ChoiceTokens(NamedTuple):
    """The output tokens so far of one of a request's `n` choices."""

    number: int
    token_ids: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class MediaItem:
    """An image, a video or audio in a prompt. Each of its encoder inputs fills one run of placeholder tokens."""

    digest: Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
    starts: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)]  # where each run begins in the prompt
    input_tokens: PositiveInt  # the length of each run
    columns: PositiveInt | None = None  # for multimodal RoPE: a run is a grid of tokens, with rows of this length
    bidirectional: bool = False  # each token of a run attends to all of that run, so no chunk may end inside one

    @property
    def end(self) -> int:
        return self.starts[-1] + self.input_tokens


class StreamPart(NamedTuple):
    """Which stream a token log belongs to, and the number of its first choice among that stream's."""

    key: str
    first_index: NonNegativeInt


@dataclass(frozen=True, slots=True)
class GenerateCommand:
    """A node's one operation: add tokens to each choice until its log is `max_length` long or ends in a stop id."""

    attempt: Attempt
    prompt: tuple[int, ...]
    max_length: int
    sampling: SamplingParams
    choices: Annotated[tuple[ChoiceTokens, ...], Field(min_length=1)] = (ChoiceTokens(0),)
    stop_ids: frozenset[int] = frozenset()
    cache_salt: str = ""  # only requests with the same salt share cached prefixes
    logprobs_from: PositiveInt | None = None  # the first of the prompt's positions that still needs a logprob
    handoff: Handoff | None = None  # None if this node also decodes
    scheduling: SchedulingParams = SchedulingParams()
    media_items: tuple[MediaItem, ...] = ()  # in the prompt's order
    adapter: NonNegativeInt = 0  # counts the LoRA adapters from 1, in the order of their names
    stream: StreamPart | None = None  # if it is set, the node holds the output for a client that may resume
    kind: Literal["generate"] = "generate"

    @property
    def common_prefix(self) -> tuple[int, ...]:
        """The tokens that the token logs of all choices begin with."""
        columns = map(set, zip(*(choice.token_ids for choice in self.choices), strict=False))
        return self.prompt + tuple(token_id for (token_id,) in takewhile(lambda ids: len(ids) == 1, columns))


class PoolingText(NamedTuple):
    """A text to embed, or a query and a document to score together."""

    token_ids: tuple[int, ...]
    second_from: NonNegativeInt = 0  # where BERT's second token type begins, or 0 if nowhere
    pooled_from: NonNegativeInt = 0  # the tokens before this are a prompt, which the pooling leaves out


@dataclass(frozen=True, slots=True)
class PoolCommand:
    """The one operation of a node whose model embeds or reranks. The texts together fit the node's `max_tokens`."""

    attempt: Attempt
    texts: Annotated[tuple[PoolingText, ...], Field(min_length=1, max_length=MAX_POOLED_TEXTS)]
    scheduling: SchedulingParams = SchedulingParams()
    tokens_before: NonNegativeInt = 0  # in the same request's earlier commands
    kind: Literal["pool"] = "pool"

    @property
    def tokens(self) -> int:
        return sum(len(text.token_ids) for text in self.texts)


@dataclass(frozen=True, slots=True)
class EncoderInput:
    """The answer to `EncoderInputWanted`: `data` is in a format of `encoder_inputs`, in base 64."""

    attempt: Attempt
    digest: str
    number: int
    data: str
    kind: Literal["encoder_input"] = "encoder_input"


@dataclass(frozen=True, slots=True)
class DropChoiceCommand:
    """Stop generating this choice. The attempt's other choices go on."""

    attempt: Attempt
    choice: int
    kind: Literal["drop"] = "drop"


@dataclass(frozen=True, slots=True)
class AbortCommand:
    """Free whatever the attempt holds. Harmless if it holds nothing."""

    attempt: Attempt
    kind: Literal["abort"] = "abort"


@dataclass(frozen=True, slots=True)
class MigrateCommand:
    """Go on with the attempt, and meanwhile send a copy of its KV to the node that will run its successor."""

    attempt: Attempt
    successor: Attempt
    address: Address
    timeout_s: float
    kind: Literal["migrate"] = "migrate"


@dataclass(frozen=True, slots=True)
class CopyPrefixCommand:
    """Send as much of this prefix as is in the prefix cache to the prefix cache of the node at `address`."""

    attempt: Attempt  # which names only this copy
    token_ids: tuple[int, ...]
    prompt_tokens: NonNegativeInt
    kv_salt: str
    media_items: tuple[MediaItem, ...]
    address: Address
    timeout_s: float
    kind: Literal["copy"] = "copy"


@dataclass(frozen=True, slots=True)
class DrainCommand:
    """Tells the node to report that it is draining, and to exit once every master has hung up."""

    kind: Literal["drain"] = "drain"


@dataclass(frozen=True, slots=True)
class SwitchRoleCommand:
    """Take this role, and tell every master."""

    role: RoleName
    kind: Literal["switch"] = "switch"


@dataclass(frozen=True, slots=True)
class ProbeKvPorts:
    """Try the KV port of each of that node's ranks, and answer with a `KvPortProbeResult`."""

    node: str
    addresses: tuple[Address, ...]
    timeout_s: float
    kind: Literal["probe"] = "probe"


@dataclass(frozen=True, slots=True)
class FindStreamCommand:
    """Answer with a `HeldStream` of that number. Only a whole one has the tokens and the body."""

    number: int
    key: str
    whole: bool
    kind: Literal["find"] = "find"


@dataclass(frozen=True, slots=True)
class KeepResponseCommand:
    """Hold this record of a background response for the other masters. Its JSON means nothing to the node."""

    key: str
    stage: ResponseStage
    response: str
    body: str
    kind: Literal["keep"] = "keep"


Command: TypeAlias = Annotated[
    GenerateCommand
    | PoolCommand
    | EncoderInput
    | DropChoiceCommand
    | AbortCommand
    | MigrateCommand
    | CopyPrefixCommand
    | DrainCommand
    | SwitchRoleCommand
    | ProbeKvPorts
    | FindStreamCommand
    | KeepResponseCommand,
    Field(discriminator="kind"),
]
Report: TypeAlias = NodeReport | KvPortProbeResult | HeldStream

MASTER_HELLO = MessageCodec[MasterHello](MasterHello)
REGISTRATION = MessageCodec[Registration](Registration)
REPORT = MessageCodec[Report](Annotated[Report, Field(discriminator="kind")])
REGISTRATION_ACK = MessageCodec[RegistrationAck](RegistrationAck)
COMMAND = MessageCodec[Command](Command)
