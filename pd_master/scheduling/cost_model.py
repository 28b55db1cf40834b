"""Estimates in seconds what one token log would cost on each node, for cache-aware routing.

The prefill cost is the wait for the node's backlog, plus the compute that its prefix cache does not save. That compute
counts several times, since later requests wait for it too. A little of the node's recent work counts as well, or an
idle cluster would send everything to the one node that has the system prompt cached, and use no other node's cache.

A node that has done little prefill or decode has only a rough estimate of that speed, from its start-up. It is assumed
to be as fast as the node that has done most, or a poor estimate would keep away the very work that would correct it.

All of this rests on reports that may be stale, which can cost time but never correctness.
"""

from bisect import bisect_left
from collections.abc import Container, Iterable
from functools import cached_property

from baton_common.protocol.messages import CachedPrefix
from baton_common.protocol.prefix_hash import pages_with_window, snapshot_name
from baton_common.scheduling.slo import SloLimits
from baton_common.scheduling.step_costs import PrefillBudget, StepCosts
from pd_master.cluster.registry import NodeRecord
from pd_master.scheduling.token_log import TokenLog

_WORK_WEIGHT = 4.0
_RECENT_WEIGHT = 0.1
_SESSION_DISCOUNT = 0.2
_TRANSFER_SHARE = 0.1  # the cost of sending a token's KV, relative to computing it
_HORIZON_TOKENS = 64  # how far ahead a decoder's speed can be predicted
_LOCAL_COST_FACTOR = 0.7  # speeds are known only roughly, so a close call should avoid the handoff
_COLD_LOCAL_TOKENS = 32  # a decode node may prefill this much of any prompt
_WARM_LOCAL_CHUNKS = 2  # a decode node may prefill this much of a prompt that it has mostly cached
_TYPICAL_STREAMS = 8
_TRUSTED_CHUNKS = 4  # a node's own speed is trusted after this much work


class RoutingCostModel:
    def __init__(
        self, log: TokenLog, limits: SloLimits, nodes: Iterable[NodeRecord], session_nodes: Container[str] = ()
    ) -> None:
        self._log = log
        self._nodes = nodes
        self._length = len(log)
        self._output_tokens = min(log.max_length - log.next_length, _HORIZON_TOKENS)
        self._step_limit_s = limits.step_s
        self._session_nodes = session_nodes
        self._cached_by_node: dict[NodeRecord, list[str]] = {}

    def cached_tokens(self, node: NodeRecord) -> int:
        """Counts the tokens that the node need not compute. With recurrent layers, a hit must end at a snapshot."""
        hashes = self._cached_hashes(node)
        count = len(hashes)
        if window := node.info.sliding_window:
            count = pages_with_window(hashes, window, node.info.page_size, node.cached.__contains__)
        while node.info.recurrent and count and snapshot_name(hashes[count - 1]) not in node.cached:
            count -= 1
        return count * node.info.page_size

    def cached_prefix(self, node: NodeRecord) -> CachedPrefix | None:
        return CachedPrefix(node.info.page_size, len(self._cached_hashes(node))) if node.info.caching else None

    def prefill_s(self, prefiller: NodeRecord) -> float:
        return self._chunk_budget(prefiller).prefill_s(self.cached_tokens(prefiller), self._length)

    def prefill_cost(self, prefiller: NodeRecord) -> float:
        cost = prefiller.backlog_s + _WORK_WEIGHT * self.prefill_s(prefiller)
        return _LOCAL_COST_FACTOR * cost if prefiller.role == "decode" else cost

    def handoff_cost(self, decoder: NodeRecord) -> float:
        """A handoff waits for two of the decoder's steps: one answers the reservation, and one the commit."""
        costs = self._decode_speed(decoder)
        missing_tokens = self._length - len(self._cached_hashes(decoder)) * decoder.info.page_size
        return 2 * (costs.step_s + decoder.load.decode_s) + _TRANSFER_SHARE * missing_tokens * costs.prompt_token_s

    def decode_cost(self, decoder: NodeRecord) -> float:
        """The delay from the node's other streams. In a burst, the master's count of them is ahead of the node's."""
        costs, others = self._decode_speed(decoder), decoder.sequences
        share_s = costs.step_s / _TYPICAL_STREAMS + costs.decode_s(1, self._length)
        return self._output_tokens * max(others * share_s, decoder.load.decode_s)

    def adjusted_cost(self, node: NodeRecord, cost: float) -> float:
        """Discounts `cost` for session affinity, and adds a penalty for the node's recent work."""
        discount = _SESSION_DISCOUNT if node.id in self._session_nodes else 0
        return (1 - discount) * cost + _RECENT_WEIGHT * node.recent_work_s

    def suits_local_prefill(self, decoder: NodeRecord) -> bool:
        """Whether a decode node could prefill the rest itself: a few tokens in one step, or a follow-up in a few."""
        cached = self.cached_tokens(decoder)
        if self._log.media_items and cached < self._log.media_items[-1].end:
            return False  # the media encoder would take cores from the node's streams
        rest, budget = self._length - cached, self._chunk_budget(decoder)
        fitting = budget.fitting_tokens(cached)
        longest = decoder.info.page_size + _WARM_LOCAL_CHUNKS * budget.max_chunk_tokens
        if rest <= min(fitting, _COLD_LOCAL_TOKENS):
            return True
        return min(rest, budget.chunk_tokens(cached)) <= fitting and rest <= min(cached, longest)

    def _cached_hashes(self, node: NodeRecord) -> list[str]:
        """Returns the hashes of the prompt's leading pages that the node has cached and may reuse."""
        if node not in self._cached_by_node:
            page_size, log = node.info.page_size, self._log
            hashes = log.hashes.of(log.prompt, page_size) if node.cached else []
            # The last token is always computed, and so is each one whose logits give a prompt logprob.
            reusable_tokens = (log.pending_logprobs.start if log.pending_logprobs else self._length) - 1
            usable = min(len(hashes), reusable_tokens // page_size)
            hits = bisect_left(hashes, True, hi=usable, key=lambda page_hash: page_hash not in node.cached)
            self._cached_by_node[node] = hashes[:hits]
        return self._cached_by_node[node]

    def _chunk_budget(self, node: NodeRecord) -> PrefillBudget:
        trusted = node.load.prefill_tokens >= _TRUSTED_CHUNKS * node.info.chunk_tokens
        costs = node.load.costs if trusted else self._best_known_prefill
        return PrefillBudget(costs, node.info.chunk_tokens, node.load.decode_s, self._step_limit_s)

    def _decode_speed(self, node: NodeRecord) -> StepCosts:
        trusted = node.load.tokens_computed - node.load.prefill_tokens >= _TRUSTED_CHUNKS * node.info.chunk_tokens
        return node.load.costs if trusted else self._best_known_decode

    @cached_property
    def _best_known_prefill(self) -> StepCosts:
        return max(self._nodes, key=lambda node: node.load.prefill_tokens).load.costs

    @cached_property
    def _best_known_decode(self) -> StepCosts:
        return max(self._nodes, key=lambda node: node.load.tokens_computed - node.load.prefill_tokens).load.costs
