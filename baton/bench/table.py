"""Summaries as a table, side by side."""

from collections.abc import Iterator
from statistics import median

from rich import box
from rich.console import Console
from rich.table import Column, Table

from baton.bench.summary import Summary
from baton.terminal.text import duration, one_line

GOOD_ENOUGH = 0.9
_LATE_S = 0.25
_LABEL_WIDTH, _COLUMN_WIDTH = 28, 17
_LATENCIES = {"First token": "ttft_s", "Between tokens": "itl_s", "Whole answer": "latency_s"}
_SPEEDS = {
    "Requests a second": "requests_per_second",
    "Prompt tokens a second": "prompt_tokens_per_second",
    "Output tokens a second": "output_tokens_per_second",
    "  of one stream": "stream_tokens_per_second",
}


def print_table(console: Console, summaries: list[Summary]) -> None:
    columns = [
        _cells(summary, next(each for each in summaries if each["rate"] == summary["rate"])) for summary in summaries
    ]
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


def _cells(summary: Summary, first: Summary) -> dict[str, str]:
    """`first` is the first subject's at the same rate."""
    cells = {
        "Rate": f"{summary['rate']:g}/s" if summary["rate"] else "",
        "Requests": f"{summary['requests']:,}",
        "Failed": f"{summary['failed']:,}",
    }
    for title, name in _LATENCIES.items():
        for key in ("p50", "p90", "p99"):
            cells[f"{title}, {key}"] = duration(summary[name][key]) if summary[name] else ""
    cells |= {title: _number(summary[name]) for title, name in _SPEEDS.items()}
    rounds = zip(summary["output_tokens_per_second_by_round"], first["output_tokens_per_second_by_round"], strict=False)
    ratios = [own / other for own, other in rounds if other]
    cells["  against the first"] = f"{median(ratios):.2f}x" if ratios and summary is not first else ""
    return cells | {
        "Prompt tokens cached": f"{summary['cached_share']:.1%}" if summary["cached_share"] else "",
        "Within limits": f"{summary['good_share']:.1%}",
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
            yield f"{which}: {summary['short_answers']} answers were shorter than asked; does it heed ignore_eos?"
        if summary["max_send_lag_s"] > _LATE_S:
            yield f"{which}: this client sent up to {duration(summary['max_send_lag_s'])} late; it lacks CPU."
    for name in dict.fromkeys(summary["name"] for summary in summaries):
        own = [summary for summary in summaries if summary["name"] == name]
        if "words" in own[0]["prompts"]:
            yield f"{name} takes no token ids, so its prompts were {own[0]['prompts']}, about one token each."
        if len(own) > 1:
            best = max((each["rate"] for each in own if each["good_share"] >= GOOD_ENOUGH), default=None)
            found = f"{best:g}/s" if best else "none of these"
            yield f"{name}: the highest rate with {GOOD_ENOUGH:.0%} within limits is {found}."
