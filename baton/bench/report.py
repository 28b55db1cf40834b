"""Prints the summaries as a table and as curves, and saves them as JSON."""

from collections.abc import Iterator
from dataclasses import asdict
from statistics import median

from rich import box
from rich.console import Console
from rich.table import Column, Table

from baton.bench.settings import BenchLoadSettings
from baton.bench.summary import Summary
from baton.terminal.charts import Chart, Panels, print_chart
from baton.terminal.result_files import BenchReportFiles
from baton.terminal.text import duration, one_line
from baton_common.scheduling.slo import SloLimits

FORMAT_VERSION = 1
MIN_ATTAINMENT = 0.9  # the share of requests that must meet the SLO for a rate to count as sustained

_PANELS: Panels = {
    "Within SLO, %": lambda summary: 100 * summary["good_share"],
    "Output tokens a second": lambda summary: summary["output_tokens_per_second"],
    "TTFT p90, s": lambda summary: summary["ttft_s"] and summary["ttft_s"]["p90"],
    "ITL p90, s": lambda summary: summary["itl_s"] and summary["itl_s"]["p90"],
}
_MAX_SEND_LAG_S = 0.25
_LABEL_WIDTH, _COLUMN_WIDTH = 28, 17
_LATENCIES = {"TTFT": "ttft_s", "ITL": "itl_s", "End-to-end": "latency_s"}
_SPEEDS = {
    "Requests a second": "requests_per_second",
    "Prompt tokens a second": "prompt_tokens_per_second",
    "Output tokens a second": "output_tokens_per_second",
    "  of one stream": "stream_tokens_per_second",
}


def report(outputs: BenchReportFiles, load: BenchLoadSettings, limits: SloLimits, summaries: list[Summary]) -> None:
    chart = Chart([(each["name"], each["rate"] or 0, each) for each in summaries], "Requests a second", _PANELS)
    _print_table(outputs.console, summaries)
    outputs.save(FORMAT_VERSION, {"load": load.describe(), "limits": asdict(limits), "results": summaries}, chart)
    if len(summaries) > 1:
        print_chart(outputs.console, chart)


def _print_table(console: Console, summaries: list[Summary]) -> None:
    baselines = {summary["rate"]: summary for summary in reversed(summaries)}  # the first target's, at each rate
    columns = [_cells(summary, baselines[summary["rate"]]) for summary in summaries]
    labels = [label for label in columns[-1] if any(column[label] for column in columns)]
    fitting = max(1, (console.width - _LABEL_WIDTH) // _COLUMN_WIDTH)
    for start in range(0, len(summaries), fitting):
        shown = slice(start, start + fitting)
        heads = (Column(one_line(each["name"]), justify="right", overflow="fold") for each in summaries[shown])
        table = Table(Column(no_wrap=True), *heads, box=box.SIMPLE_HEAD, pad_edge=False)
        for label in labels:
            table.add_row(label, *(column[label] for column in columns[shown]))
        console.print(table)
    for note in _notes(summaries):
        console.print(one_line(note), soft_wrap=True)


def _cells(summary: Summary, baseline: Summary) -> dict[str, str]:
    """One column of the table, by row label. `baseline` is the first target's summary at the same rate."""
    cells = {
        "Rate": f"{summary['rate']:g}/s" if summary["rate"] else "",
        "Requests": f"{summary['requests']:,}",
        "Failed": f"{summary['failed']:,}",
    }
    for title, name in _LATENCIES.items():
        for key in ("p50", "p90", "p99"):
            cells[f"{title}, {key}"] = duration(summary[name][key]) if summary[name] else ""
    cells |= {title: _number(summary[name]) for title, name in _SPEEDS.items()}
    rounds = zip(*(each["output_tokens_per_second_by_round"] for each in (summary, baseline)), strict=False)
    ratios = [own / other for own, other in rounds if other]
    cells["  against the first"] = f"{median(ratios):.2f}x" if ratios and summary is not baseline else ""
    return cells | {
        "Prompt tokens cached": f"{summary['cached_share']:.1%}" if summary["cached_share"] else "",
        "Within SLO": f"{summary['good_share']:.1%}",
        "Goodput, requests a second": _number(summary["goodput"]),
    }


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _notes(summaries: list[Summary]) -> Iterator[str]:
    for summary in summaries:
        which = summary["name"] + (f" at {summary['rate']:g}/s" if summary["rate"] else "")
        for message, count in summary["errors"].items():
            yield f"{which}: {count} failed: {message}"
        if summary["short_answers"]:
            yield f"{which}: {summary['short_answers']} answers were shorter than asked; does it support ignore_eos?"
        if summary["max_send_lag_s"] > _MAX_SEND_LAG_S:
            yield f"{which}: requests went out up to {duration(summary['max_send_lag_s'])} late; this client lacks CPU."
    for name in dict.fromkeys(summary["name"] for summary in summaries):
        own = [summary for summary in summaries if summary["name"] == name]
        if "words" in own[0]["prompts"]:
            yield f"{name} takes no token ids, so its prompts were {own[0]['prompts']}, about one token each."
        if len(own) > 1:
            best = max((each["rate"] for each in own if each["good_share"] >= MIN_ATTAINMENT), default=None)
            found = f"{best:g}/s" if best else "none of these"
            yield f"{name}: the highest rate with {MIN_ATTAINMENT:.0%} within the SLO is {found}."
