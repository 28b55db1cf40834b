"""Finds how many nodes a load needs, and simulates every split of them.

All of a long trace on every split of many nodes would take too long. So the splits are then compared on the trace's
busiest stretch, and only those that the advice rests on get all of it.
"""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from itertools import groupby

from rich.console import Console
from rich.progress import Progress

from baton.bench.report import MIN_ATTAINMENT
from baton.bench.workload import BenchRequest, at_rate
from baton.plan.case import MAX_NODES, RoleSplit, SimulationCase
from baton.plan.simulator.simulation import Outcome, Simulation
from baton.plan.simulator.workers import SimulatorProcessPool
from baton_common.scheduling.slo import SloLimits
from baton_common.system.host import usable_cores

_STRETCH_REQUESTS = 800
_SIZING_SLOS = 20  # a stretch that sizes a cluster lasts this many TTFT SLOs, so that no queue can hide an overload
_FINALISTS = 3  # at most: unified, the best split, and auto-balanced


def candidates_for(case: SimulationCase) -> set[RoleSplit]:
    """The fewest unified nodes and the smallest even split that serve the busiest stretch, and all splits of as few."""
    requests = case.requests
    rate = len(requests) / max(requests[-1].at_s - requests[0].at_s, case.routing.ttft_slo)
    count = min(len(requests), max(_STRETCH_REQUESTS, round(rate * _SIZING_SLOS * case.routing.ttft_slo)))
    case = replace(case, requests=_busiest(requests, count))
    with Console(stderr=True).status("Looking for the fewest nodes"):
        unified, split = _fewest(case, lambda nodes: RoleSplit(unified=nodes)), _fewest(case, RoleSplit.even)
    return {unified, split, *RoleSplit.all_of(min(unified.nodes, split.nodes))}


def _fewest(case: SimulationCase, layout: Callable[[int], RoleSplit]) -> RoleSplit:
    """It gives up at so many nodes that nearly every request has one to itself."""

    def suffice(nodes: int) -> bool:
        return Simulation(replace(case, split=layout(nodes))).attains(MIN_ATTAINMENT)

    costs, requests = case.profile.costs, case.requests
    alone_s = sum(
        costs.tokens_s(0, each.prompt_tokens)
        + each.output_tokens * (costs.step_s + costs.decode_s(1, each.prompt_tokens))
        for each in requests
    )
    most = min(MAX_NODES, len(requests), 2 + math.ceil(2 * alone_s / max(requests[-1].at_s, case.routing.ttft_slo)))
    too_few, enough = 0, 1
    while not suffice(enough):
        if enough >= most:
            return RoleSplit(unified=most)
        too_few, enough = enough, min(most, 2 * enough)
    return layout(bisect_left(range(enough), True, too_few + 1, key=suffice))


def sweep(cases: list[SimulationCase], *, exhaustive: bool) -> list[Outcome]:
    """Cases with the same rate and number of nodes must be adjacent in `cases`."""
    groups = [list(group) for _, group in groupby(cases, lambda case: (case.rate, case.split.nodes))]
    console, outcomes = Console(stderr=True), list[Outcome]()
    with SimulatorProcessPool(usable_cores()) as workers, Progress(console=console, transient=True) as progress:

        def simulate(label: str, batch: list[SimulationCase]) -> list[Outcome]:
            return list(progress.track(workers.simulate(batch), len(batch), description=label))

        for group in groups:
            requests, label = group[0].requests, f"{group[0].split.nodes} nodes"
            if exhaustive or len(group) <= _FINALISTS or len(requests) <= 2 * _STRETCH_REQUESTS:
                outcomes += simulate(label, group)
                continue
            stretch = _busiest(requests, _STRETCH_REQUESTS)
            screened = simulate(f"{label}, busiest stretch", [replace(case, requests=stretch) for case in group])
            fixed = [each for each in screened if each["prefill"] and not each["balanced"]]
            best = best_of(fixed, group[0].routing.limits)
            finalists = [case for case, each in zip(group, screened, strict=True) if each is best or each not in fixed]
            outcomes += [each | {"stretch": True} for each in screened] + simulate(f"{label}, whole load", finalists)
    return [{"stretch": False} | outcome for outcome in outcomes]


def best_of(outcomes: list[Outcome], limits: SloLimits) -> Outcome:
    """The outcome with the highest SLO attainment. Ties go to the one whose p90 latencies have most headroom."""

    def slo_ratio(outcome: Outcome) -> float:
        pairs = (outcome["ttft_s"], limits.ttft_s), (outcome["tail_gap_s"], limits.itl_s)
        return max((figures["p90"] / limit_s for figures, limit_s in pairs if figures), default=0.0)

    return max(outcomes, key=lambda outcome: (round(outcome["good_share"], 3), -slo_ratio(outcome)))


def _busiest(requests: list[BenchRequest], count: int) -> list[BenchRequest]:
    first = min(range(len(requests) - count + 1), key=lambda i: requests[i + count - 1].at_s - requests[i].at_s)
    return at_rate(requests[first : first + count], None)
