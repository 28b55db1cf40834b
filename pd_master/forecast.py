"""What one token log would cost on each node, in seconds.

The cost of reading it is the wait for the node's backlog, and the work that the cache leaves. That work counts several
times, since all who come later wait for it too. A little of what a node was given of late counts as well, or an idle
cluster would send everything to the one node that knows the system prompt, and use only that node's cache.

A node that has done little of some work has only a guess at its speed, from its start. It is taken to be as fast as
the node that has done most, or a poor guess would keep from it the work that would correct it.

All of this rests on reports that may be stale, which can cost time and nothing else.
"""

from bisect import bisect_left
from collections.abc import Container, Iterable
from functools import cached_property

from common.latency import Limits
from common.messages import Holding
from common.prefix_hash import snapshot_name
from common.speed import Pace, Speed
from pd_master.registry import Member
from pd_master.token_log import TokenLog

_WORK_WEIGHT = 4.0
_RECENT_WEIGHT = 0.1
_SESSION_DISCOUNT = 0.2
_TRANSFER_SHARE = 0.1  # sending a token, against computing it
_ANSWER_TOKENS = 64  # how far ahead a writer's speed can be foreseen
_LOCAL_FAVOUR = 0.7  # speeds are known only roughly, and a close call should not send tokens around
_COLD_LOCAL_TOKENS = 32
_WARM_LOCAL_CHUNKS = 2
_TYPICAL_STREAMS = 8
_TRUSTED_CHUNKS = 4


class Forecast:
    def __init__(
        self, log: TokenLog, limits: Limits, members: Iterable[Member], session_nodes: Container[str] = ()
    ) -> None:
        self._log = log
        self._members = members
        self._length = len(log)
        self._answer_tokens = min(log.max_length - log.next_length, _ANSWER_TOKENS)
        self._step_limit_s = limits.step_s
        self._session_nodes = session_nodes
        self._held: dict[Member, list[str]] = {}

    def cached_tokens(self, member: Member) -> int:
        """Those that it need not compute."""
        hashes = self._held_hashes(member)
        count = len(hashes)
        while member.info.slotted and count and snapshot_name(hashes[count - 1]) not in member.cached:
            count -= 1
        return count * member.info.page_size

    def holding(self, member: Member) -> Holding | None:
        return Holding(member.info.page_size, len(self._held_hashes(member))) if member.info.caching else None

    def work_s(self, reader: Member) -> float:
        return self._pace(reader).reading_s(self.cached_tokens(reader), self._length)

    def reading_cost(self, reader: Member) -> float:
        cost = reader.backlog_s + _WORK_WEIGHT * self.work_s(reader)
        return _LOCAL_FAVOUR * cost if reader.info.role == "decode" else cost

    def handoff_cost(self, writer: Member) -> float:
        """The writer answers the reservation and the commit, each at the end of a step."""
        speed = self._writing_speed(writer)
        missing_tokens = self._length - len(self._held_hashes(writer)) * writer.info.page_size
        return 2 * (speed.step_s + writer.load.streams_s) + _TRANSFER_SHARE * missing_tokens * speed.prompt_token_s

    def writing_cost(self, writer: Member) -> float:
        """What the other streams there would cost it. In a burst, the master's own count is ahead of the node's."""
        speed, others = self._writing_speed(writer), max(len(writer.assigned), writer.load.running)
        share_s = speed.step_s / _TYPICAL_STREAMS + speed.streams_s(1, self._length)
        return self._answer_tokens * max(others * share_s, writer.load.streams_s)

    def weighed(self, member: Member, cost: float) -> float:
        """With what speaks for or against the node apart from this log."""
        discount = _SESSION_DISCOUNT if member.info.id in self._session_nodes else 0
        return (1 - discount) * cost + _RECENT_WEIGHT * member.recent_s

    def is_short_on(self, writer: Member) -> bool:
        """Whether a decode node could read the rest itself: a few tokens in one step, or a follow-up in a few."""
        cached = self.cached_tokens(writer)
        if self._log.clips and cached < self._log.clips[-1].end:  # an encoder would take cores from its streams
            return False
        rest, pace = self._length - cached, self._pace(writer)
        fitting, longest = (
            pace.fitting_tokens(cached),
            writer.info.page_size + _WARM_LOCAL_CHUNKS * pace.max_chunk_tokens,
        )
        if rest <= min(fitting, _COLD_LOCAL_TOKENS):
            return True
        return min(rest, pace.chunk_tokens(cached)) <= fitting and rest <= min(cached, longest)

    def _held_hashes(self, member: Member) -> list[str]:
        """Of the pages at the log's start that it has."""
        if member not in self._held:
            page_size, log = member.info.page_size, self._log
            hashes = log.hashes.of(log.prompt, page_size) if member.cached else []
            usable = min(len(hashes), ((log.unscored.start if log.unscored else self._length) - 1) // page_size)
            self._held[member] = hashes[: bisect_left(hashes, True, hi=usable, key=lambda h: h not in member.cached)]
        return self._held[member]

    def _pace(self, member: Member) -> Pace:
        has_read = member.load.tokens_read >= _TRUSTED_CHUNKS * member.info.chunk_tokens
        speed = member.load.speed if has_read else self._best_known_reading
        return Pace(speed, member.info.chunk_tokens, member.load.streams_s, self._step_limit_s)

    def _writing_speed(self, member: Member) -> Speed:
        has_written = (
            member.load.tokens_computed - member.load.tokens_read >= _TRUSTED_CHUNKS * member.info.chunk_tokens
        )
        return member.load.speed if has_written else self._best_known_writing

    @cached_property
    def _best_known_reading(self) -> Speed:
        return max(self._members, key=lambda member: member.load.tokens_read).load.speed

    @cached_property
    def _best_known_writing(self) -> Speed:
        return max(self._members, key=lambda member: member.load.tokens_computed - member.load.tokens_read).load.speed
