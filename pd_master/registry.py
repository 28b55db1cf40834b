"""The nodes that the master knows, and what it has given each."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

from common.choices import awaited_width
from common.messages import Load, NodeInfo, RoleName

_REMEDIES = {
    "config": "give it the master's MODEL and --revision",
    "tokenizer": "give it the master's MODEL and --tokenizer",
    "weights": "give it the other nodes' MODEL and --revision",
    "precision": "give it the other nodes' --dtype",
}


class Refusal(Exception):
    """Why a node may not join."""


class Room(NamedTuple):
    pages: int
    sequences: int


@dataclass(eq=False)
class Member:
    """A node, for the life of one link."""

    info: NodeInfo
    load: Load
    heard_at: float
    # By log id: the length of each log that involves the node, and the room for each that is still on its way there.
    assigned: dict[int, int] = field(default_factory=dict)
    incoming: dict[int, Room] = field(default_factory=dict)
    # It has just turned a handoff away, so its last report promises too much.
    busy: bool = False

    def room_for(self, tokens: int, choices: int) -> Room:
        """Each further choice takes a page of its own. More than the node has means all of it."""
        pages = -(-tokens // self.info.page_size) + choices - 1
        return Room(min(pages, self.load.pages.total), min(choices, self.info.max_sequences))

    def has_room_for(self, tokens: int, choices: int) -> bool:
        needed = self.room_for(tokens, awaited_width(choices, self.info.max_sequences))
        pages, sequences = map(sum, zip(needed, *self.incoming.values(), strict=True))
        return not self.busy and pages <= self.load.room_pages and sequences <= self.load.room_sequences


class Registry:
    def __init__(self, config_digest: str, tokenizer_digest: str) -> None:
        self._expected = {"config": config_digest, "tokenizer": tokenizer_digest}
        self._members: list[Member] = []
        self.most_members = 0

    def __iter__(self) -> Iterator[Member]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    def add(self, member: Member) -> None:
        """The master has no weights, so those and their precision are held to the nodes that are there."""
        expected = asdict(self._members[0].info.fingerprint) if self._members else self._expected
        for name, value in asdict(member.info.fingerprint).items():
            if value != expected.get(name, value):
                raise Refusal(f"mismatch in {name}; {_REMEDIES[name]}")
        if member.info.role == "decode" and member.info.kv_address is None:
            raise Refusal("a decode node needs an address for KV")
        self._members.append(member)
        self.most_members = max(self.most_members, len({known.info.id for known in self}))

    def remove(self, member: Member) -> None:
        self._members.remove(member)

    def fitting(self, tokens: int, *roles: RoleName) -> list[Member]:
        return [member for member in self if member.info.role in roles and member.info.max_tokens >= tokens]

    @property
    def missing_roles(self) -> list[str]:
        present = {member.info.role for member in self}
        return [] if "unified" in present else [role for role in ("prefill", "decode") if role not in present]

    @property
    def max_tokens(self) -> int:
        """The longest log that some node could finish."""
        return max((member.info.max_tokens for member in self.fitting(0, "decode", "unified")), default=0)
