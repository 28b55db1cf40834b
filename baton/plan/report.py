"""Prints the results of the simulations as tables, curves and a recommendation."""

from collections.abc import Iterator
from itertools import groupby

from rich import box
from rich.console import Console
from rich.table import Column, Table

from baton.bench.report import MIN_ATTAINMENT
from baton.plan.simulator.simulation import Outcome
from baton.plan.sweep import best_of
from baton.terminal.charts import Chart, Panels
from baton.terminal.text import duration
from baton_common.scheduling.slo import SloLimits

FORMAT_VERSION = 1

_PANELS: Panels = {
    "Goodput, requests a second": lambda outcome: outcome["goodput"],
    "Within SLO, %": lambda outcome: 100 * outcome["good_share"],
    "TTFT p90, s": lambda outcome: outcome["ttft_s"] and outcome["ttft_s"]["p90"],
    "Tail ITL p90, s": lambda outcome: outcome["tail_gap_s"] and outcome["tail_gap_s"]["p90"],
}
_HEADS = "Within\nSLO", "Goodput\na second", "TTFT\np50", "TTFT\np90", "Tail ITL\np90", "Cached", "Busiest\nnode"


def chart_of(outcomes: list[Outcome]) -> Chart:
    """Plots the first outcome of each split, so that all points of a curve come from the same requests."""
    points: dict[tuple[str, int], Outcome] = {}
    for outcome in [outcome for outcome in outcomes if not outcome["balanced"]]:
        points.setdefault((_cluster(outcome), outcome["prefill"]), outcome)
    return Chart([(*key, outcome) for key, outcome in points.items()], "Prefill nodes (0 is unified)", _PANELS)


def print_tables(console: Console, outcomes: list[Outcome]) -> None:
    for (cluster, stretch), group in groupby(outcomes, lambda outcome: (_cluster(outcome), outcome["stretch"])):
        rows = list(group)
        title = f"{cluster}, {'the busiest' if stretch else 'all'} {rows[0]['requests']:,} requests"
        heads = (Column(head, justify="right") for head in _HEADS)
        table = Table(Column("Split", no_wrap=True), *heads, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for outcome in rows:
            table.add_row(*_cells(outcome))
        console.print(title, style="bold")
        console.print(table)


def advice(outcomes: list[Outcome], limits: SloLimits) -> Iterator[str]:
    whole = [outcome for outcome in outcomes if not outcome["stretch"]]
    for rate, group in groupby(whole, lambda outcome: outcome["rate"]):
        own, opening = list(group), f"At {rate:g} requests a second" if rate else "For this load"
        enough = [outcome["nodes"] for outcome in own if outcome["good_share"] >= MIN_ATTAINMENT]
        nodes = min(enough, default=max(outcome["nodes"] for outcome in own))
        candidates = [outcome for outcome in own if outcome["nodes"] == nodes]
        best = best_of(candidates, limits)
        if enough:
            yield f"{opening}, use {_as_flags(best)}: {best['good_share']:.1%} are within the SLO."
        else:
            yield f"{opening}, none has {MIN_ATTAINMENT:.0%} within the SLO. The best is {_as_flags(best)}."
        others = [outcome for outcome in candidates if _differ_in_kind(outcome, best)]
        if others and best["good_share"]:
            other = best_of(others, limits)
            gain = round(100 * (best["good_share"] - other["good_share"]))
            verdict = "makes little difference" if not gain else "does not pay" if best["unified"] else "pays"
            yield f"Disaggregating {verdict}: with {_as_flags(other)} it is {other['good_share']:.1%}."
        rivals = [each for each in own if each["good_share"] >= MIN_ATTAINMENT and _differ_in_kind(each, best)]
        if (needed := min((each["nodes"] for each in rivals), default=0)) > nodes:
            yield f"{'A split' if best['unified'] else 'A unified cluster'} would need {needed} nodes."
        if best["failed"]:
            yield f"{best['failed']:,} requests were longer than kv_tokens, or found the master's queue full."


def _differ_in_kind(one: Outcome, other: Outcome) -> bool:
    return bool(one["unified"]) != bool(other["unified"])


def _cluster(outcome: Outcome) -> str:
    nodes = f"{outcome['nodes']} node{'s' if outcome['nodes'] > 1 else ''}"
    return nodes + (f" at {outcome['rate']:g}/s" if outcome["rate"] else "")


def _as_flags(outcome: Outcome) -> str:
    if outcome["balanced"]:
        return f"--auto-balance on {outcome['nodes']} nodes"
    return " ".join(f"--{role} {outcome[role]}" for role in ("prefill", "decode", "unified") if outcome[role])


def _cells(outcome: Outcome) -> list[str]:
    latencies = ("ttft_s", "p50"), ("ttft_s", "p90"), ("tail_gap_s", "p90")
    return [
        outcome["name"],
        f"{outcome['good_share']:.1%}",
        f"{outcome['goodput']:.3g}",
        *(duration(outcome[name][key]) if outcome[name] else "" for name, key in latencies),
        f"{outcome['cached_share']:.1%}",
        f"{outcome['busiest_node']:.2f}x" if outcome["busiest_node"] else "",
    ]
