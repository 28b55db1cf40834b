"""Which nodes continue a token log."""

from dataclasses import dataclass

from pd_master.errors import unavailable
from pd_master.registry import Member, Registry
from pd_master.selectors import Selector
from pd_master.token_log import TokenLog


@dataclass(frozen=True)
class Route:
    writer: Member  # takes the log to its end
    prefill: Member | None = None  # computes the log so far, samples one token and hands the KV to the writer

    @property
    def members(self) -> list[Member]:
        return [self.writer] if self.prefill is None else [self.prefill, self.writer]


def find_route(log: TokenLog, registry: Registry, select: Selector, *, may_hand_off: bool) -> Route | None:
    """None means that every decode node is full for now. It raises if waiting would not help."""
    next_length = min(len(log) + 1, log.max_length)
    prefills = registry.fitting(next_length, "prefill") if may_hand_off and log.undivided else []
    if prefills and next_length == log.max_length:  # its one token leaves nothing for decode to do
        return Route(select(prefills + registry.fitting(next_length, "unified")))

    # Few open-ended logs get near the limit, so any node may take one, and gives it back if it outgrows the node.
    needed = next_length if log.open_ended else log.max_length
    writers = registry.fitting(needed, "decode", "unified") or registry.fitting(needed, "prefill")
    if not writers:
        which = f"node with room for {needed} tokens" if registry else "prefill, decode or unified node"
        raise unavailable(f"No {which} is left to continue this request.")
    if prefills:
        writers = [w for w in writers if w.info.role != "decode" or w.has_room_for(next_length, len(log.answers))]
    if not writers:
        return None
    writer = select(writers)
    return Route(writer, select(prefills) if prefills and writer.info.role == "decode" else None)
