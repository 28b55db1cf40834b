"""The default's goodput against unified nodes and the best strict split, simulated: `make bench-layouts`.

`TRACE` and `MOONCAKE` name the two traces' files. `NODES`, `LOADS` and `LIMITS` choose among the cases, and `PROFILE`
names a speed profile. The default starts from an even split, whatever the load.
"""

import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from itertools import product
from pathlib import Path
from statistics import fmean, geometric_mean, quantiles
from typing import NamedTuple

from baton.bench.report import MIN_ATTAINMENT
from baton.bench.traces import read_trace
from baton.bench.workload import BenchRequest, at_rate
from baton.plan.case import RoleSplit, SimulationCase
from baton.plan.profile import read_profile
from baton.plan.simulator.simulation import Simulation
from baton_common.settings import LocalPrefillMode, RoutingSettings
from baton_common.system import gc_tuning
from benchmarks.cluster import chosen
from benchmarks.planning.swing import swinging

PROFILE = read_profile(Path(os.environ.get("PROFILE", Path(__file__).parents[1] / "profiles" / "cpu.json")))
# The TTFT SLO in prefills of the load's p90 prompt on an idle node, and the ITL SLO in empty steps.
LIMITS = {"tight-ttft": (2, 10), "tight-gap": (8, 3), "balanced": (4, 5)}
LOADS = {"azure": "TRACE", "mooncake": "MOONCAKE", "swing": None}
FIRST_ROW, LENGTH_DIVISOR, REQUESTS_PER_NODE, LEAST_REQUESTS, MOST_REQUESTS = 2000, 4, 100, 800, 3200
RATE_STEP, LOWEST_STEP = 1.02, -200  # the rates that are tried are the nodes' raw capacity, times a power of the step
FAR_BEHIND_STEPS = 8  # how far a split that is behind unified nodes is followed
FIRST_GUESSES = {"azure": -18, "mooncake": -2, "swing": -26}  # these only save time


class Case(NamedTuple):
    nodes: int
    load: str
    limits: str


@cache
def requests_of(load: str, nodes: int) -> list[BenchRequest]:
    count = min(max(LEAST_REQUESTS, REQUESTS_PER_NODE * nodes), MOST_REQUESTS)
    if (variable := LOADS[load]) is None:
        return swinging(count)
    return [each.shortened(LENGTH_DIVISOR) for each in read_trace(Path(os.environ[variable]))[FIRST_ROW:][:count]]


def work_s(requests: list[BenchRequest]) -> tuple[float, float]:
    """A request's mean time in prefill and in decode, without the steps' own."""
    costs = PROFILE.costs
    return (
        fmean(costs.tokens_s(0, each.prompt_tokens) for each in requests),
        fmean(each.output_tokens * costs.decode_s(1, each.prompt_tokens) for each in requests),
    )


def rate_at(case: Case, step: int) -> float:
    return case.nodes / sum(work_s(requests_of(case.load, case.nodes))) * RATE_STEP**step


def simulation(case: Case, split: RoleSplit, mode: LocalPrefillMode, step: int) -> Simulation:
    requests, (prefills, steps) = requests_of(case.load, case.nodes), LIMITS[case.limits]
    long_prompt = round(quantiles((each.prompt_tokens for each in requests), n=10)[-1])
    routing = RoutingSettings(
        prefills * PROFILE.costs.tokens_s(0, long_prompt), steps * PROFILE.step_s, local_prefill=mode
    )
    return Simulation(SimulationCase(split, rate := rate_at(case, step), at_rate(requests, rate), PROFILE, routing))


def attains(case: Case, split: RoleSplit, mode: LocalPrefillMode, step: int) -> bool:
    return simulation(case, split, mode, step).attains(MIN_ATTAINMENT)


def highest(passes: Callable[[int], bool], guess: int, lowest: int = LOWEST_STEP) -> int:
    """The last step that passes, or else the lowest. It doubles its strides away from the guess, and then bisects."""
    goes_up, near, stride = passes(guess), guess, 2
    while (far := near + (stride if goes_up else -stride)) > lowest and passes(far) == goes_up:
        near, stride = far, 2 * stride
    low, high = sorted((near, max(far, lowest)))
    while high - low > 1:
        low, high = (middle, high) if passes(middle := (low + high) // 2) else (low, middle)
    return low


def best_split(case: Case, lowest: int) -> tuple[int, int]:
    """Returns the best step and its number of prefill nodes. It climbs from the split that matches the work."""

    @cache
    def passes(prefill: int, step: int) -> bool:
        split = RoleSplit(prefill, case.nodes - prefill)
        return 0 < prefill < case.nodes and attains(case, split, LocalPrefillMode.NEVER, step)

    prefill_s, decode_s = work_s(requests_of(case.load, case.nodes))
    best = min(max(1, round(case.nodes * prefill_s / (prefill_s + 2 * decode_s))), case.nodes - 1)
    step = highest(partial(passes, best), lowest + FAR_BEHIND_STEPS, lowest) if passes(best, lowest + 1) else lowest
    for stride in sorted({max(1, case.nodes // parts) for parts in (8, 16, 32, 64)}, reverse=True):
        while better := next((each for each in (best - stride, best + stride) if passes(each, step + 1)), None):
            best, step = better, highest(partial(passes, better), step + 1)
        if step == lowest and stride <= case.nodes // 16:
            break
    return step, best


def measure(load: str, limits: str, sizes: list[int]) -> list[float]:
    """Prints a row for each number of nodes, and returns their ratios. Each size's result is the next one's guess."""
    ratios, unified, lead = [], FIRST_GUESSES[load], 0
    for case in (Case(nodes, load, limits) for nodes in sizes):
        unified = highest(partial(attains, case, RoleSplit(unified=case.nodes), LocalPrefillMode.AUTO), unified)
        split, prefill = best_split(case, lowest := unified - FAR_BEHIND_STEPS)
        better = max(unified, split)
        default = highest(partial(attains, case, RoleSplit.even(case.nodes), LocalPrefillMode.AUTO), better + lead)
        ratios.append(RATE_STEP ** (lead := default - better))
        rates = [f"{rate_at(case, step):.3g}" for step in (unified, max(split, lowest + 1), default, 0)]
        rates[1] = f"Under {rates[1]}" if split == lowest else f"{rates[1]} ({prefill}+{case.nodes - prefill})"
        print("|", " | ".join([*map(str, case), *rates, f"{ratios[-1]:.2f}"]), "|", flush=True)
        unified += 4  # a larger cluster evens out more of the bursts
    return ratios


def main() -> None:
    loads = [load for load in chosen("LOADS", LOADS) if (variable := LOADS[load]) is None or variable in os.environ]
    kinds, sizes = list(product(loads, chosen("LIMITS", LIMITS))), list(map(int, chosen("NODES", ["4", "16", "64"])))
    print("| Nodes | Load | Limits | Unified | Best split | Default | Raw capacity | Against the better |")
    print("|---" * 8 + "|", flush=True)
    with ProcessPoolExecutor(initializer=gc_tuning.collect_rarely) as processes:
        ratios = {kind: processes.submit(measure, *kind, sizes) for kind in kinds}
    for limits in chosen("LIMITS", LIMITS):
        own = [ratio for load in loads for ratio in ratios[load, limits].result()]
        print(f"{limits}: at least {min(own):.2f}, and {geometric_mean(own):.2f} in the geometric mean")


if __name__ == "__main__":
    main()
