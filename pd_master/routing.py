"""Which nodes continue a token log."""

from dataclasses import dataclass

from pd_master.registry import Member, Registry, writers_among
from pd_master.selectors import Selector
from pd_master.token_log import TokenLog


@dataclass(frozen=True)
class Route:
    writer: Member  # takes the log to its end
    prefill: Member | None = None  # computes the log so far, samples one token and hands the KV to the writer

    @property
    def members(self) -> list[Member]:
        return [self.writer] if self.prefill is None else [self.prefill, self.writer]


@dataclass(frozen=True)
class Candidates:
    writers: list[Member]
    prefills: list[Member]

    @classmethod
    def of(cls, log: TokenLog, registry: Registry, numerics: str | None) -> "Candidates":
        """If nodes of these numerics can finish the log, they alone are asked, since they give the very same tokens."""
        # Few open-ended logs get near the limit, so any node may take one, and gives it back if it outgrows the node.
        able = registry.fitting(log.next_length if log.open_ended else log.max_length)
        alike = [member for member in able if member.info.numerics == numerics]
        prefills = [member for member in registry.fitting(log.next_length) if member.info.role == "prefill"]
        if alike:
            prefills = [member for member in prefills if member.info.numerics == numerics]
        return cls(writers_among(alike or able), prefills)

    def route(self, log: TokenLog, select: Selector, *, may_hand_off: bool) -> Route | None:
        """None means that every decode node is full for now."""
        writers, prefills = self.writers, self.prefills if may_hand_off and log.undivided else []
        if prefills and log.next_length == log.max_length:  # its one token leaves nothing for decode to do
            return Route(select(prefills + [writer for writer in writers if writer.info.role == "unified"]))
        if prefills:
            width = len(log.answers)
            writers = [
                each for each in writers if each.info.role != "decode" or each.has_room_for(log.next_length, width)
            ]
        if not writers:
            return None
        writer = select(writers)
        return Route(writer, select(prefills) if prefills and writer.info.role == "decode" else None)
