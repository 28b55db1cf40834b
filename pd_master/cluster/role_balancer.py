"""How many nodes each role needs, and which node should change its role.

Demand is counted in nodes. That for prefill is the time that the nodes spend on prompts, and what it would take to
clear their backlog soon. That for decode is how full the writers are, by whichever runs out first: the time in a step,
sequences or pages. Both come from the nodes' reports, so they include every master's work, and both are smoothed.

A node changes sides only if one side is well used, and the other would still be clearly better off without it. So
no switch leads to a state that calls for its reversal.
"""

import math
from itertools import permutations

from baton_common.protocol.messages import RoleName
from baton_common.scheduling.slo import SloLimits
from pd_master.cluster.registry import NodeRecord, NodeRegistry

_TARGET_USE = 0.7
_WORTH_HELPING = 0.5
_MARGIN = 0.8
# In units of the limit on the first token, which sets how fast a cluster must react.
_SMOOTHING, _PAUSE, _PAUSE_BEFORE_REVERSAL = 1.5, 0.5, 6.0


class RoleBalancer:
    def __init__(self, registry: NodeRegistry, limits: SloLimits) -> None:
        self._registry = registry
        self._limits = limits
        self._demand: dict[RoleName, float] = {"prefill": 0.0, "decode": 0.0}
        self._prefill_s: dict[NodeRecord, float] = {}
        self._observed_at: float | None = None
        self._switched_at: dict[RoleName, float] = {"prefill": -math.inf, "decode": -math.inf}  # to that role

    def observe(self, now: float) -> None:
        prefill_s = {node: node.load.prefill_s for node in self._registry}
        if self._observed_at is not None and (elapsed_s := now - self._observed_at) > 0:
            spent_s = sum(total - self._prefill_s.get(node, total) for node, total in prefill_s.items())
            backlog_s = sum(node.backlog_s for node in self._registry)
            samples: dict[RoleName, float] = {
                "prefill": spent_s / elapsed_s + backlog_s / self._limits.overdue_s,
                "decode": sum(map(self._fullness, self._registry)),
            }
            weight = -math.expm1(-elapsed_s / (_SMOOTHING * self._limits.ttft_s))
            for role, sample in samples.items():
                self._demand[role] += weight * (sample - self._demand[role])
        self._prefill_s, self._observed_at = prefill_s, now

    def wanted(self) -> dict[RoleName, int]:
        """For an autoscaler. Unified nodes are scaled only in a cluster that has no others; beside them they help."""
        roles = [node.info.role for node in self._registry.fitting(0)]
        needs = {role: demand / _TARGET_USE for role, demand in self._demand.items()}
        total, unified = sum(needs.values()), roles.count("unified")
        if roles and unified == len(roles):
            return {"prefill": 0, "decode": 0, "unified": max(1, math.ceil(total))}
        left = max(0.0, 1 - unified / total) if total else 0.0
        return {role: max(1, math.ceil(left * need)) for role, need in needs.items()} | {"unified": unified}

    def choose_switch(self, now: float) -> tuple[NodeRecord, RoleName] | None:
        nodes = self._registry.fitting(0)
        since_s = {role: (now - at) / self._limits.ttft_s for role, at in self._switched_at.items()}
        if min(since_s.values()) < _PAUSE or any(node.ordered_role for node in nodes):
            return None
        sides = {role: [node for node in nodes if node.info.role == role] for role in self._demand}
        for needy, other in permutations(sides):
            if len(sides[other]) < 2 or since_s[other] < _PAUSE_BEFORE_REVERSAL:
                continue
            use = self._demand[needy] / len(sides[needy]) if sides[needy] else math.inf
            if use > _WORTH_HELPING and self._demand[other] / (len(sides[other]) - 1) < _MARGIN * use:
                self._switched_at[needy] = now
                return min(sides[other], key=lambda node: node.load.running), needy
        return None

    def _fullness(self, node: NodeRecord) -> float:
        load = node.load
        if not load.decode_s:
            return 0.0
        # If even an empty step breaks the limit, no number of nodes would help.
        room_s = max(self._limits.step_s - load.speed.step_s, load.speed.step_s / 2)
        sequences = (load.running - load.waiting) / node.info.max_sequences
        return max(load.decode_s / room_s, sequences, load.pages.held / load.pages.total)
