"""Simulates every split under every load.

All of a long trace on every split of many nodes would take too long. So the splits are then compared on the trace's
busiest stretch, and only those that the advice rests on get all of it.
"""

from dataclasses import replace
from itertools import groupby

from rich.console import Console
from rich.progress import Progress

from baton.bench.workload import BenchRequest, at_rate
from baton.plan.case import SimulationCase
from baton.plan.simulator.simulation import Outcome
from baton.plan.simulator.workers import SimulatorProcessPool
from baton_common.scheduling.slo import SloLimits
from baton_common.system.host import usable_cores

_STRETCH_REQUESTS = 800
_FINALISTS = 3  # at most: unified, the best split, and auto-balanced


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
