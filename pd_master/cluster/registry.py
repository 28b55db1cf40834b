"""The nodes that the master knows, and the work that it has assigned to each."""

import math
from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import asdict, dataclass, field, replace
from statistics import fmean
from typing import Any, NamedTuple

from baton_common.protocol.messages import MAX_STORED_NAMES, NodeInfo, NodeLoad, NodeReport, RoleName
from baton_common.scheduling.backfill import backfill_reserve, choices_to_reserve
from baton_common.scheduling.slo import SloLimits
from baton_common.scheduling.step_costs import PrefillBudget

_REPLACEMENT_S = 30.0
_LAST_NODES = 2  # a prefill and a decode node
_REMEDIES = {  # for each field of a node's fingerprint, in the order in which they are compared
    "backend": "give it the other nodes' --backend",
    "config": "give it the master's MODEL and --revision, or a new name with --add-as",
    "tokenizer": "give it the master's MODEL and --tokenizer",
    "adapters": "give it the master's --lora-modules",
    "weights": "give it the other nodes' MODEL, --revision and adapter files, or a higher --weights-version",
    "precision": "give it the other nodes' --dtype",
    "kv_dtype": "give it the other nodes' --kv-cache-dtype",
}


class RegistrationRefused(Exception):
    """A node may not join the cluster. The message says why, and what to change."""


class ReservedCapacity(NamedTuple):
    pages: int
    sequences: int


@dataclass(eq=False)
class NodeRecord:
    """What the master knows of one node. A node that reconnects gets a new record."""

    info: NodeInfo
    load: NodeLoad
    heard_at: float
    assigned: dict[int, int] = field(default_factory=dict)  # by log id: the length of each log that is routed here
    incoming: dict[int, ReservedCapacity] = field(
        default_factory=dict
    )  # by log id: what is reserved for logs yet to start
    busy: bool = False  # it has just refused a transfer, so its last report overstates its room
    cached: set[str] = field(default_factory=set)  # the names of the pages and snapshots that it has reported cached
    unacknowledged_s: dict[int, float] = field(default_factory=dict)  # by log id: prefill time not yet in its report
    recent_work_s: float = 0.0  # a decaying sum of the work that was routed to it
    requested_role: RoleName | None = None  # set until the node reports that it has switched
    shedding: bool = False  # it has switched to prefill, and may still have streams to migrate
    rebalanced_at: float = -math.inf  # when it was last searched for a stream to move
    sought_prompt_at: float = -math.inf  # when the others were last searched for a prompt that it could take
    has_given_prompt: bool = False  # since its last report, which thus overstates its backlog
    pulls: bool = True  # cleared for a while when pulling a prefix has taken it longer than computing that would
    # The nodes that cannot send it KV, and those that have reached it since the latest such failure was found.
    unreachable_from: set["NodeRecord"] = field(default_factory=set, repr=False)
    reached_from: set["NodeRecord"] = field(default_factory=set, repr=False)

    def update(self, report: NodeReport, now: float) -> None:
        self.load, self.heard_at, self.busy = report.load, now, False
        self.has_given_prompt = False
        self.cached.difference_update(report.evicted)
        self.cached.update(report.cached)
        cells = self.load.pages.total * (2 if self.info.sliding_window else 1) + self.info.max_sequences
        if len(self.cached) > 2 * (cells + MAX_STORED_NAMES):
            self.cached.clear()  # the node reports more than it can hold, and must not fill the master's memory
        if report.role == self.requested_role:
            self.requested_role = None
        if report.role is not None and report.role != self.role:
            self.info, self.shedding = replace(self.info, role=report.role), report.role == "prefill"

    @property
    def id(self) -> str:
        return self.info.id

    @property
    def role(self) -> RoleName:
        return self.info.role

    @property
    def max_tokens(self) -> int:
        return self.info.max_tokens

    @property
    def sequences(self) -> int:
        """How many it has or will have. In a burst, the master's own count is ahead of the node's report."""
        return max(len(self.assigned), self.load.running)

    @property
    def backlog_s(self) -> float:
        return self.load.backlog_s + sum(self.unacknowledged_s.values())

    @property
    def kv_reachable(self) -> bool:
        """Whether its own KV port works. If any sender still reaches it, the fault lies elsewhere."""
        return not self.unreachable_from or bool(self.reached_from)

    def step_fullness(self, limits: SloLimits, added_s: float = 0.0) -> float:
        """The share that its streams take of the time that the ITL SLO leaves for them in a step.

        If even an empty step is too long, no number of nodes would help, so that time has a floor.
        """
        load = self.load
        room_s = max(limits.step_s(load.spread) - load.costs.step_s, load.costs.step_s / 2)
        return (load.decode_s + load.arriving_s + added_s) / room_s

    def prefill_budget(self, limits: SloLimits) -> PrefillBudget:
        return PrefillBudget(
            self.load.costs, self.info.chunk_tokens, self.load.decode_s, limits.step_s(self.load.spread)
        )

    def shares_cores_with(self, other: "NodeRecord") -> bool:
        return self.info.core_group is not None and self.info.core_group == other.info.core_group

    def reaches(self, target: "NodeRecord") -> bool:
        return self not in target.unreachable_from

    def can_copy_to(self, target: "NodeRecord") -> bool:
        """Whether its cached pages can join that node's prefix cache, and change no answer there."""
        own, other = self.info, target.info
        are_alike = (own.numerics, own.page_size, own.fingerprint) == (
            other.numerics,
            other.page_size,
            other.fingerprint,
        )
        return are_alike and target is not self and other.transfers_kv and other.caching and self.reaches(target)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.info.page_size)

    def capacity_for(self, tokens: int, choices: int) -> ReservedCapacity:
        """Each choice after the first needs a page of its own. The result is capped at the node's size."""
        pages = self.pages_for(tokens) + choices - 1
        return ReservedCapacity(min(pages, self.load.pages.total), min(choices, self.info.max_sequences))

    def has_room_for(self, tokens: int, choices: int) -> bool:
        return self.has_capacity(self.capacity_for(tokens, choices_to_reserve(choices, self.info.max_sequences)))

    def max_backfill_tokens(self, choices: int) -> int:
        """Returns the length of the longest log with that many choices that may be backfilled onto this node."""
        reserve = ReservedCapacity(backfill_reserve(self.load.pages.total), backfill_reserve(self.info.max_sequences))
        pages, sequences = map(sum, zip(reserve, *self.incoming.values(), strict=True))
        width = choices_to_reserve(choices, self.info.max_sequences)
        if self.busy or sequences + width > self.load.room_sequences:
            return 0
        return max(0, self.load.room_pages - pages - (width - 1)) * self.info.page_size

    def has_capacity(self, needed: ReservedCapacity) -> bool:
        pages, sequences = map(sum, zip(needed, *self.incoming.values(), strict=True))
        return not self.busy and pages <= self.load.room_pages and sequences <= self.load.room_sequences


class NodeRegistry:
    def __init__(
        self, config_digest: str, tokenizer_digest: str, adapters: tuple[str, ...] = (), *, transfers_kv: bool = True
    ) -> None:
        self._master_fingerprint: dict[str, Any] = {
            "config": config_digest,
            "tokenizer": tokenizer_digest,
            "adapters": adapters,
        }
        # The master loads no weights, so the first node of each weights version supplies the rest of its fingerprint.
        self._fingerprints: dict[int, dict[str, Any]] = {}
        self.backend: str | None = None  # what the nodes run, or last ran if none is left
        self._nodes: list[NodeRecord] = []
        self._had_all_roles = False
        self._transfers_kv = transfers_kv  # if the backend cannot transfer KV, its nodes can only be unified
        self._last_decoder_max_tokens = 0
        self.peak_nodes = 0  # the most that have been joined at once
        self.replacement_s = _REPLACEMENT_S  # how long the replacement of a lost node may take

    def __iter__(self) -> Iterator[NodeRecord]:
        return iter(self._nodes)

    def __len__(self) -> int:
        return len(self._nodes)

    def add(self, node: NodeRecord, versions_in_use: Container[int] = ()) -> None:
        """Other weights need another version, unless no node and no request of the old ones is left."""
        fingerprint, version = asdict(node.info.fingerprint), node.info.weights_version
        expected = self._master_fingerprint | ({"backend": self.backend} if self._nodes else {})
        if version in versions_in_use or any(known.info.weights_version == version for known in self):
            expected = self._fingerprints.get(version, expected)
        for name, remedy in _REMEDIES.items():
            if fingerprint[name] != expected.get(name, fingerprint[name]):
                raise RegistrationRefused(f"mismatch in {name}; {remedy}")
        self._fingerprints[version], self.backend = fingerprint, node.info.fingerprint.backend
        self._transfers_kv = node.info.transfers_kv
        self._nodes.append(node)
        self.note_roles()
        self.replacement_s = max(self.replacement_s, _REPLACEMENT_S + 2 * node.info.start_s)
        self.peak_nodes = max(self.peak_nodes, len({known.id for known in self}))

    def version_for_new_request(self, tokens: int) -> int:
        """While weights are replaced, the least busy version. The last old nodes get nothing, so that they empty."""
        by_version = defaultdict[int, list[int]](list)
        for node in self.available(tokens):
            by_version[node.info.weights_version].append(node.sequences)
        newest = max(by_version, default=0)
        few = min(_LAST_NODES, len(by_version[newest]))
        older = [version for version, nodes in by_version.items() if version != newest and len(nodes) > few]
        return min(newest, *older, key=lambda version: fmean(by_version[version])) if older else newest

    def is_last_of_old_weights(self, node: NodeRecord) -> bool:
        versions = [other.info.weights_version for other in self.available() if other is not node]
        return node.info.weights_version not in versions and node.info.weights_version < max(versions, default=0)

    def note_roles(self) -> None:
        self._had_all_roles = self._had_all_roles or not self.missing_roles

    def remove(self, node: NodeRecord) -> None:
        self._nodes.remove(node)
        if node.role != "prefill":
            self._last_decoder_max_tokens = node.max_tokens

    def available(self, tokens: int = 0) -> list[NodeRecord]:
        """Lists the nodes that are not draining and can hold a log of that length."""
        return [node for node in self if not node.load.draining and node.max_tokens >= tokens]

    @property
    def missing_roles(self) -> list[str]:
        """The roles that new requests must wait for. At start-up both are needed; after that, any node will do."""
        present = {node.role for node in self.available()}
        if "unified" in present or (present and self._had_all_roles):
            return []
        if not self._transfers_kv:
            return ["unified"]
        return [role for role in ("prefill", "decode") if role not in present]

    @property
    def max_tokens(self) -> int:
        """The longest log that is accepted. It does not shrink while the only decode node is being replaced."""
        limits = [node.max_tokens for node in decoders_among(self._nodes)]
        if all(node.role == "prefill" for node in self):
            limits.append(self._last_decoder_max_tokens)
        return max(limits)


def decoders_among(nodes: list[NodeRecord]) -> list[NodeRecord]:
    """Returns the nodes that may decode. Prefill nodes do so only if there are no others."""
    return [node for node in nodes if node.role != "prefill"] or nodes
