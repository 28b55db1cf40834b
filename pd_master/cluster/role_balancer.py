"""Estimates how many nodes each role needs, and picks a node to switch between prefill and decode.

Demand is counted in nodes. Prefill demand is the time that the nodes spend on prompts, plus what it would take to clear
their backlog soon. Decode demand is how full the decoders are, by whichever runs out first: step time, sequences or
pages. Both come from the nodes' reports, so they include every master's work, and both are smoothed.

A node switches only if the role that gains it is well used, and the role that loses it would still be clearly less
loaded. So no switch leads to a state that calls for its reversal.
"""

import math
from itertools import permutations

from baton_common.protocol.messages import RoleName
from baton_common.scheduling.slo import SloLimits
from pd_master.cluster.registry import NodeRecord, NodeRegistry

_TARGET_UTILIZATION = 0.7
_MIN_UTILIZATION = 0.5
_MARGIN = 0.8
# These are multiples of the TTFT SLO, which sets how fast a cluster must react.
_SMOOTHING, _COOLDOWN, _REVERSAL_COOLDOWN = 1.5, 0.5, 6.0


class RoleBalancer:
    def __init__(self, registry: NodeRegistry, limits: SloLimits) -> None:
        self._registry = registry
        self._limits = limits
        self._demand: dict[RoleName, float] = {"prefill": 0.0, "decode": 0.0}
        self._prefill_s: dict[NodeRecord, float] = {}
        self._observed_at: float | None = None
        self._switched_at: dict[RoleName, float] = {"prefill": -math.inf, "decode": -math.inf}  # by new role

    def observe(self, now: float) -> None:
        prefill_s = {node: node.load.prefill_s for node in self._registry}
        if self._observed_at is not None and (elapsed_s := now - self._observed_at) > 0:
            spent_s = sum(total - self._prefill_s.get(node, total) for node, total in prefill_s.items())
            backlog_s = sum(node.backlog_s for node in self._registry)
            samples: dict[RoleName, float] = {
                "prefill": spent_s / elapsed_s + backlog_s / self._limits.overdue_s,
                "decode": sum(map(self._decode_utilization, self._registry)),
            }
            weight = -math.expm1(-elapsed_s / (_SMOOTHING * self._limits.ttft_s))
            for role, sample in samples.items():
                self._demand[role] += weight * (sample - self._demand[role])
        self._prefill_s, self._observed_at = prefill_s, now

    def is_prefill_busy(self) -> bool:
        return self._demand["prefill"] > _MIN_UTILIZATION * sum(node.role == "prefill" for node in self._registry)

    def wanted(self) -> dict[RoleName, int]:
        """Gives an autoscaler its targets. In a mixed cluster, unified nodes stay and cover part of the demand."""
        roles = [node.role for node in self._registry.available()]
        needs = {role: demand / _TARGET_UTILIZATION for role, demand in self._demand.items()}
        total, unified = sum(needs.values()), roles.count("unified")
        if roles and unified == len(roles):
            return {"prefill": 0, "decode": 0, "unified": max(1, math.ceil(total))}
        left = max(0.0, 1 - unified / total) if total else 0.0
        return {role: max(1, math.ceil(left * need)) for role, need in needs.items()} | {"unified": unified}

    def choose_switch(self, now: float) -> tuple[NodeRecord, RoleName] | None:
        nodes = self._registry.available()
        since_s = {role: (now - at) / self._limits.ttft_s for role, at in self._switched_at.items()}
        if min(since_s.values()) < _COOLDOWN or any(node.requested_role for node in nodes):
            return None
        by_role = {role: [node for node in nodes if node.role == role] for role in self._demand}
        for gainer, donor in permutations(by_role):
            if len(by_role[donor]) < 2 or since_s[donor] < _REVERSAL_COOLDOWN:
                continue
            utilization = self._demand[gainer] / len(by_role[gainer]) if by_role[gainer] else math.inf
            donor_utilization = self._demand[donor] / (len(by_role[donor]) - 1)
            if utilization > _MIN_UTILIZATION and donor_utilization < _MARGIN * utilization:
                self._switched_at[gainer] = now
                return min(by_role[donor], key=lambda node: node.load.running), gainer
        return None

    def _decode_utilization(self, node: NodeRecord) -> float:
        load = node.load
        if not load.decode_s:
            return 0.0
        sequences = (load.running - load.waiting) / node.info.max_sequences
        return max(node.step_fullness(self._limits), sequences, load.fullest_pool.held / load.fullest_pool.total)
