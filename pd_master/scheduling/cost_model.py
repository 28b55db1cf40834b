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

from baton_common.protocol.messages import CachedPrefix
from baton_common.protocol.prefix_hash import snapshot_name
from baton_common.scheduling.slo import SloLimits
from baton_common.scheduling.step_costs import ChunkBudget, StepCosts
from pd_master.cluster.registry import NodeRecord
from pd_master.scheduling.token_log import TokenLog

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


class CostModel:
    def __init__(
        self, log: TokenLog, limits: SloLimits, nodes: Iterable[NodeRecord], session_nodes: Container[str] = ()
    ) -> None:
        self._log = log
        self._nodes = nodes
        self._length = len(log)
        self._answer_tokens = min(log.max_length - log.next_length, _ANSWER_TOKENS)
        self._step_limit_s = limits.step_s
        self._session_nodes = session_nodes
        self._held: dict[NodeRecord, list[str]] = {}

    def cached_tokens(self, node: NodeRecord) -> int:
        """Those that it need not compute."""
        hashes = self._held_hashes(node)
        count = len(hashes)
        while node.info.recurrent and count and snapshot_name(hashes[count - 1]) not in node.cached:
            count -= 1
        return count * node.info.page_size

    def cached_prefix(self, node: NodeRecord) -> CachedPrefix | None:
        return CachedPrefix(node.info.page_size, len(self._held_hashes(node))) if node.info.caching else None

    def work_s(self, prefiller: NodeRecord) -> float:
        return self._chunk_budget(prefiller).prefill_s(self.cached_tokens(prefiller), self._length)

    def reading_cost(self, prefiller: NodeRecord) -> float:
        cost = prefiller.backlog_s + _WORK_WEIGHT * self.work_s(prefiller)
        return _LOCAL_FAVOUR * cost if prefiller.info.role == "decode" else cost

    def handoff_cost(self, decoder: NodeRecord) -> float:
        """The writer answers the reservation and the commit, each at the end of a step."""
        speed = self._writing_speed(decoder)
        missing_tokens = self._length - len(self._held_hashes(decoder)) * decoder.info.page_size
        return 2 * (speed.step_s + decoder.load.decode_s) + _TRANSFER_SHARE * missing_tokens * speed.prompt_token_s

    def writing_cost(self, decoder: NodeRecord) -> float:
        """What the other streams there would cost it. In a burst, the master's own count is ahead of the node's."""
        speed, others = self._writing_speed(decoder), max(len(decoder.assigned), decoder.load.running)
        share_s = speed.step_s / _TYPICAL_STREAMS + speed.decode_s(1, self._length)
        return self._answer_tokens * max(others * share_s, decoder.load.decode_s)

    def weighed(self, node: NodeRecord, cost: float) -> float:
        """With what speaks for or against the node apart from this log."""
        discount = _SESSION_DISCOUNT if node.info.id in self._session_nodes else 0
        return (1 - discount) * cost + _RECENT_WEIGHT * node.recent_s

    def is_short_on(self, decoder: NodeRecord) -> bool:
        """Whether a decode node could read the rest itself: a few tokens in one step, or a follow-up in a few."""
        cached = self.cached_tokens(decoder)
        if (
            self._log.media_items and cached < self._log.media_items[-1].end
        ):  # an encoder would take cores from its streams
            return False
        rest, chunk_budget = self._length - cached, self._chunk_budget(decoder)
        fitting, longest = (
            chunk_budget.fitting_tokens(cached),
            decoder.info.page_size + _WARM_LOCAL_CHUNKS * chunk_budget.max_chunk_tokens,
        )
        if rest <= min(fitting, _COLD_LOCAL_TOKENS):
            return True
        return min(rest, chunk_budget.chunk_tokens(cached)) <= fitting and rest <= min(cached, longest)

    def _held_hashes(self, node: NodeRecord) -> list[str]:
        """Of the pages at the log's start that it has."""
        if node not in self._held:
            page_size, log = node.info.page_size, self._log
            hashes = log.hashes.of(log.prompt, page_size) if node.cached else []
            usable = min(
                len(hashes), ((log.pending_logprobs.start if log.pending_logprobs else self._length) - 1) // page_size
            )
            self._held[node] = hashes[: bisect_left(hashes, True, hi=usable, key=lambda h: h not in node.cached)]
        return self._held[node]

    def _chunk_budget(self, node: NodeRecord) -> ChunkBudget:
        has_read = node.load.prefill_tokens >= _TRUSTED_CHUNKS * node.info.chunk_tokens
        speed = node.load.speed if has_read else self._best_known_reading
        return ChunkBudget(speed, node.info.chunk_tokens, node.load.decode_s, self._step_limit_s)

    def _writing_speed(self, node: NodeRecord) -> StepCosts:
        has_written = node.load.tokens_computed - node.load.prefill_tokens >= _TRUSTED_CHUNKS * node.info.chunk_tokens
        return node.load.speed if has_written else self._best_known_writing

    @cached_property
    def _best_known_reading(self) -> StepCosts:
        return max(self._nodes, key=lambda node: node.load.prefill_tokens).load.speed

    @cached_property
    def _best_known_writing(self) -> StepCosts:
        return max(self._nodes, key=lambda node: node.load.tokens_computed - node.load.prefill_tokens).load.speed
