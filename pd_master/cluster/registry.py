"""The nodes that the master knows, and what it has given each."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import NamedTuple

from baton_common.protocol.messages import NodeInfo, NodeLoad, NodeReport, RoleName
from baton_common.scheduling.backfill import backfill_reserve, choices_to_reserve

_REPLACEMENT_S = 30.0
_REMEDIES = {  # in the order in which they are compared
    "backend": "give it the other nodes' --backend",
    "config": "give it the master's MODEL and --revision",
    "tokenizer": "give it the master's MODEL and --tokenizer",
    "weights": "give it the other nodes' MODEL and --revision",
    "precision": "give it the other nodes' --dtype",
}


class NodeRefused(Exception):
    """Why a node may not join."""


class Capacity(NamedTuple):
    pages: int
    sequences: int


@dataclass(eq=False)
class NodeRecord:
    """A node, for the life of one link."""

    info: NodeInfo
    load: NodeLoad
    heard_at: float
    # By log id: the length of each log that involves the node, and the room for each that is still on its way there.
    assigned: dict[int, int] = field(default_factory=dict)
    incoming: dict[int, Capacity] = field(default_factory=dict)
    # It has just turned a handoff away, so its last report promises too much.
    busy: bool = False
    cached: set[str] = field(default_factory=set)  # the names of its pages and snapshots, as far as it has told
    unacknowledged_s: dict[int, float] = field(default_factory=dict)  # by log id: reading that its load omits
    recent_s: float = 0.0  # the work that it was given of late
    ordered_role: RoleName | None = None  # until it has taken it
    shedding: bool = False  # it has turned to prefill, and may still have streams
    # The nodes that cannot send it KV, and those that have been seen to reach it since the last of these was found.
    unreachable_from: set["NodeRecord"] = field(default_factory=set, repr=False)
    reached_from: set["NodeRecord"] = field(default_factory=set, repr=False)

    def update(self, report: NodeReport, now: float) -> None:
        self.load, self.heard_at, self.busy = report.load, now, False
        self.cached.difference_update(report.evicted)
        self.cached.update(report.cached)
        if len(self.cached) > 2 * (self.load.pages.total + self.info.max_sequences):
            self.cached.clear()  # the node is wrong, and must not fill the master's memory
        if report.role == self.ordered_role:
            self.ordered_role = None
        if report.role is not None and report.role != self.info.role:
            self.info, self.shedding = replace(self.info, role=report.role), report.role == "prefill"

    @property
    def backlog_s(self) -> float:
        return self.load.backlog_s + sum(self.unacknowledged_s.values())

    @property
    def kv_reachable(self) -> bool:
        """While another sender reaches it, the fault is not at its own port."""
        return not self.unreachable_from or bool(self.reached_from)

    def reaches(self, target: "NodeRecord") -> bool:
        return self not in target.unreachable_from

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.info.page_size)

    def room_for(self, tokens: int, choices: int) -> Capacity:
        """Each further choice takes a page of its own. More than the node has means all of it."""
        pages = self.pages_for(tokens) + choices - 1
        return Capacity(min(pages, self.load.pages.total), min(choices, self.info.max_sequences))

    def has_room_for(self, tokens: int, choices: int) -> bool:
        return self.has(self.room_for(tokens, choices_to_reserve(choices, self.info.max_sequences)))

    def longest_passer(self, choices: int) -> int:
        """The longest log with that many choices that may come here out of turn."""
        kept = Capacity(backfill_reserve(self.load.pages.total), backfill_reserve(self.info.max_sequences))
        pages, sequences = map(sum, zip(kept, *self.incoming.values(), strict=True))
        width = choices_to_reserve(choices, self.info.max_sequences)
        if self.busy or sequences + width > self.load.room_sequences:
            return 0
        return max(0, self.load.room_pages - pages - (width - 1)) * self.info.page_size

    def has(self, room: Capacity) -> bool:
        pages, sequences = map(sum, zip(room, *self.incoming.values(), strict=True))
        return not self.busy and pages <= self.load.room_pages and sequences <= self.load.room_sequences


class NodeRegistry:
    def __init__(self, config_digest: str, tokenizer_digest: str) -> None:
        self._own = {"config": config_digest, "tokenizer": tokenizer_digest}
        self._shared = self._own  # the master has no weights, so it takes those and their precision from the nodes
        self._nodes: list[NodeRecord] = []
        self._was_whole = False
        self._moves_kv = True  # or no other roles can come
        self._last_writers_tokens = 0
        self.most_nodes = 0
        self.replacement_s = _REPLACEMENT_S  # within which a lost node should be back

    def __iter__(self) -> Iterator[NodeRecord]:
        return iter(self._nodes)

    def __len__(self) -> int:
        return len(self._nodes)

    def add(self, node: NodeRecord, *, streams_wait: bool = False) -> None:
        """The weights may change only when there is neither a node nor a stream of the old ones."""
        fingerprint = asdict(node.info.fingerprint)
        expected = self._shared if self._nodes or streams_wait else self._own
        for name, remedy in _REMEDIES.items():
            if fingerprint[name] != expected.get(name, fingerprint[name]):
                raise NodeRefused(f"mismatch in {name}; {remedy}")
        self._shared, self._moves_kv = fingerprint, node.info.moves_kv
        self._nodes.append(node)
        self.note_roles()
        self.replacement_s = max(self.replacement_s, _REPLACEMENT_S + 2 * node.info.start_s)
        self.most_nodes = max(self.most_nodes, len({known.info.id for known in self}))

    @property
    def backend(self) -> str | None:
        """That of the nodes, or of the last that there were."""
        return self._shared.get("backend")

    def note_roles(self) -> None:
        self._was_whole = self._was_whole or not self.missing_roles

    def remove(self, node: NodeRecord) -> None:
        self._nodes.remove(node)
        if node.info.role != "prefill":
            self._last_writers_tokens = node.info.max_tokens

    def fitting(self, tokens: int) -> list[NodeRecord]:
        """The nodes that take new work of that length."""
        return [node for node in self if not node.load.draining and node.info.max_tokens >= tokens]

    @property
    def missing_roles(self) -> list[str]:
        """What new requests must wait for: both roles at the start, and after that any node."""
        present = {node.info.role for node in self.fitting(0)}
        if "unified" in present or (present and self._was_whole):
            return []
        if not self._moves_kv:
            return ["unified"]
        return [role for role in ("prefill", "decode") if role not in present]

    @property
    def max_tokens(self) -> int:
        """The longest log that is taken. It does not shrink while the only decode node is being replaced."""
        limits = [node.info.max_tokens for node in decoders_among(self._nodes)]
        if all(node.info.role == "prefill" for node in self):
            limits.append(self._last_writers_tokens)
        return max(limits)


def decoders_among(nodes: list[NodeRecord]) -> list[NodeRecord]:
    """Those that write answers. Prefill nodes do so only for want of others."""
    return [node for node in nodes if node.info.role != "prefill"] or nodes
