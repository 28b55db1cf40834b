"""Estimates in seconds what one token log would cost on each node, for cache-aware routing.

The prefill cost is the wait for the node's backlog, plus the compute that its prefix cache does not save. That compute
counts several times, since later requests wait for it too. A little of the node's recent work counts as well, or an
idle cluster would send everything to the one node that has the system prompt cached, and use no other node's cache.

A node that has done little prefill or decode has only a rough estimate of that speed, from its start-up. It is assumed
to be as fast as the node that has done most, or a poor estimate would keep away the very work that would correct it.

What a node lacks in its pool it may load from its tiers, or pull from a peer's pool, if that is much quicker.

All of this rests on reports that may be stale, which can cost time but never correctness.
"""

from bisect import bisect_left
from collections.abc import Callable, Container, Iterable
from functools import cached_property
from typing import NamedTuple

from baton_common.protocol.messages import CachedPrefix
from baton_common.protocol.prefix_hash import resumable_pages, stored_name
from baton_common.scheduling.slo import SloLimits
from baton_common.scheduling.step_costs import PrefillBudget, StepCosts
from pd_master.cluster.registry import NodeRecord
from pd_master.scheduling.token_log import TokenLog

_WORK_WEIGHT = 4.0
_RECENT_WEIGHT = 0.1
_OVERTAKEN_SHARE = 0.5  # a new prompt overtakes late ones, but they still count in part, since they get some turns
_SESSION_DISCOUNT = 0.2
_TRANSFER_SHARE = 0.1  # the cost of sending a token's KV, relative to computing it
_HORIZON_TOKENS = 64  # how far ahead a decoder's speed can be predicted
_ARRIVING_SHARE = 0.5  # a stream whose KV is on its way will slow about this much of a prefill that starts now
_COLD_LOCAL_TOKENS = 32  # a decode node may prefill this much of any prompt
_WARM_LOCAL_CHUNKS = 2  # a decode node may prefill this much of a prompt that it has mostly cached
_TYPICAL_STREAMS = 8
_TRUSTED_CHUNKS = 4  # a node's own speed is trusted after this much work
_LOAD_SHARE = 0.05  # the cost of loading a token's KV from a tier, relative to computing it
_PULL_ADVANTAGE = 2.0  # a pull must be this many times as quick as computing, since it takes time on two nodes


class PrefixPull(NamedTuple):
    source: NodeRecord
    tokens: int  # the length of the prefix that it has
    pull_s: float
    compute_s: float  # how long the part that travels would take to compute


class RoutingCostModel:
    def __init__(
        self, log: TokenLog, limits: SloLimits, nodes: Iterable[NodeRecord], session_nodes: Container[str] = ()
    ) -> None:
        self._log = log
        self._nodes = nodes
        self._length = len(log)
        self.mean_position = self._length // 2
        self._output_tokens = min(log.max_length - log.next_length, _HORIZON_TOKENS)
        self._limits = limits
        self._session_nodes = session_nodes
        self._hashes: dict[int, list[str]] = {}  # by page size

    def cached_tokens(self, node: NodeRecord) -> int:
        """Counts the tokens that the node need not compute, since it has their KV in its pool or in its tiers."""
        return self._hit_tokens(node, lambda name: name in node.cached or stored_name(name) in node.cached)

    def pooled_tokens(self, node: NodeRecord) -> int:
        return self._hit_tokens(node, node.cached.__contains__)

    def cached_prefix(self, node: NodeRecord) -> CachedPrefix | None:
        return CachedPrefix(node.info.page_size, self._pooled_pages(node)) if node.info.caching else None

    def compute_s(self, node: NodeRecord, start: int, stop: int) -> float:
        return self._chunk_budget(node).prefill_s(start, stop)

    def pull_for(self, target: NodeRecord) -> PrefixPull | None:
        """Returns the peer that has the longest prefix, if pulling that is worth it."""
        holders = (each for each in self._holders if target.pulls and each[1].can_copy_to(target))
        tokens, source = next(holders, (0, target))
        if not tokens or tokens <= (cached := self.cached_tokens(target)):
            return None
        pull_s = self._step_wait_s(source) + 2 * self._step_wait_s(target) + self._transfer_s(target, tokens)
        budget = self._chunk_budget(target)
        compute_s = budget.prefill_s(cached, self._length) - budget.prefill_s(tokens, self._length)
        return PrefixPull(source, tokens, pull_s, compute_s) if _PULL_ADVANTAGE * pull_s < compute_s else None

    def prefill_s(self, prefiller: NodeRecord) -> float:
        if pull := self.pull_for(prefiller):
            return pull.pull_s + self.compute_s(prefiller, pull.tokens, self._length)
        budget, cached = self._chunk_budget(prefiller), self.cached_tokens(prefiller)
        loaded = cached and cached - self.pooled_tokens(prefiller)
        return _LOAD_SHARE * loaded * budget.costs.prompt_token_s + budget.prefill_s(cached, self._length)

    def prefill_cost(self, prefiller: NodeRecord) -> float:
        return prefiller.backlog_s - _OVERTAKEN_SHARE * prefiller.load.late_s + _WORK_WEIGHT * self.prefill_s(prefiller)

    def step_fullness(self, decoder: NodeRecord) -> float:
        """With this log's streams."""
        choices = len(self._log.outputs)
        return decoder.step_fullness(
            self._limits, self._decode_speed(decoder).decode_s(choices, choices * self._length)
        )

    def handoff_cost(self, decoder: NodeRecord) -> float:
        """A handoff waits for two of the decoder's steps: one answers the reservation, and one the commit."""
        step_s = self._decode_speed(decoder).step_s + decoder.load.decode_s
        return 2 * step_s + self._transfer_s(decoder, self._length)

    def decode_cost(self, decoder: NodeRecord) -> float:
        """The delay from the node's other streams. In a burst, the master's count of them is ahead of the node's."""
        costs, others = self._decode_speed(decoder), decoder.sequences
        share_s = costs.step_s / _TYPICAL_STREAMS + costs.decode_s(1, self._length)
        return self._output_tokens * max(others * share_s, decoder.load.decode_s)

    def adjusted_cost(self, node: NodeRecord, cost: float) -> float:
        """Discounts `cost` for session affinity, and adds a penalty for the node's recent work."""
        discount = _SESSION_DISCOUNT if node.id in self._session_nodes else 0
        return (1 - discount) * cost + _RECENT_WEIGHT * node.recent_work_s

    def unified_cost(self, node: NodeRecord) -> float:
        """The adjusted cost of both prefill and decode on one node."""
        return self.adjusted_cost(node, self.prefill_cost(node) + self.decode_cost(node))

    def needs_encoder(self, node: NodeRecord) -> bool:
        """The media encoder would take cores from a decode node's streams, however little slack they have."""
        return bool(self._log.media_items) and self.cached_tokens(node) < self._log.media_items[-1].end

    def suits_local_prefill(self, decoder: NodeRecord) -> bool:
        """Whether a decode node could prefill the rest itself: a few tokens in one step, or a follow-up in a few."""
        cached = self.cached_tokens(decoder)
        if self.needs_encoder(decoder):
            return False
        rest, budget = self._length - cached, self._chunk_budget(decoder)
        fitting = budget.fitting_tokens(cached)
        longest = decoder.info.page_size + _WARM_LOCAL_CHUNKS * budget.max_chunk_tokens
        if rest <= min(fitting, _COLD_LOCAL_TOKENS):
            return True
        return min(rest, budget.chunk_tokens(cached)) <= fitting and rest <= min(cached, longest)

    def _transfer_s(self, target: NodeRecord, tokens: int) -> float:
        missing_tokens = max(0, tokens - self._pooled_pages(target) * target.info.page_size)
        return _TRANSFER_SHARE * missing_tokens * self._decode_speed(target).prompt_token_s

    def _step_wait_s(self, node: NodeRecord) -> float:
        """How long a message waits for the node's step to end, on average."""
        budget = self._chunk_budget(node)
        chunk_s = min(node.load.backlog_s, budget.costs.tokens_s(0, budget.chunk_tokens(0)))
        return (budget.costs.step_s + budget.decode_s + chunk_s) / 2

    def _hit_tokens(self, node: NodeRecord, has: Callable[[str], bool]) -> int:
        info, hashes = node.info, self._usable_hashes(node)
        hashes = hashes[: _leading(hashes, has)]
        return info.page_size * resumable_pages(
            hashes, has, info.page_size, info.sliding_window, recurrent=info.recurrent
        )

    def _pooled_pages(self, node: NodeRecord) -> int:
        return _leading(self._usable_hashes(node), node.cached.__contains__)

    def _usable_hashes(self, node: NodeRecord) -> list[str]:
        if not node.cached:
            return []
        if (page_size := node.info.page_size) not in self._hashes:
            # The last token is always computed, and so is each one whose logits give a prompt logprob.
            pending = self._log.pending_logprobs
            reusable_tokens = (pending.start if pending else self._length) - 1
            self._hashes[page_size] = self._log.page_hashes(page_size)[: reusable_tokens // page_size]
        return self._hashes[page_size]

    @cached_property
    def _holders(self) -> list[tuple[int, NodeRecord]]:
        """The nodes that have a prefix in their pools, the longest first, and of equals the least busy."""
        holders = [(tokens, node) for node in self._nodes if (tokens := self.pooled_tokens(node))]
        return sorted(holders, key=lambda each: (-each[0], each[1].load.backlog_s + each[1].load.decode_s))

    def _chunk_budget(self, node: NodeRecord) -> PrefillBudget:
        trusted = node.load.prefill_tokens >= _TRUSTED_CHUNKS * node.info.chunk_tokens
        costs = node.load.costs if trusted else self._best_known_prefill
        decode_s = node.load.decode_s + _ARRIVING_SHARE * node.load.arriving_s
        return node.prefill_budget(self._limits)._replace(costs=costs, decode_s=decode_s)

    def _decode_speed(self, node: NodeRecord) -> StepCosts:
        trusted = node.load.tokens_computed - node.load.prefill_tokens >= _TRUSTED_CHUNKS * node.info.chunk_tokens
        return node.load.costs if trusted else self._best_known_decode

    @cached_property
    def _best_known_prefill(self) -> StepCosts:
        return max(self._nodes, key=lambda node: node.load.prefill_tokens).load.costs

    @cached_property
    def _best_known_decode(self) -> StepCosts:
        return max(self._nodes, key=lambda node: node.load.tokens_computed - node.load.prefill_tokens).load.costs


def _leading(hashes: list[str], has: Callable[[str], bool]) -> int:
    """Counts the pages up to the first that is missing. A cache drops a prefix from its end, so this can bisect."""
    if not (hashes and has(hashes[0])):
        return 0
    return bisect_left(hashes, True, key=lambda page_hash: not has(page_hash))
