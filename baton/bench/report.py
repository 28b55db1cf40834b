"""The results, as a table, curves and JSON."""

from collections.abc import Callable
from dataclasses import asdict

from baton.bench.settings import LoadSettings
from baton.bench.summary import Summary
from baton.bench.table import print_table
from baton.terminal.charts import Chart, Row, print_chart
from baton.terminal.outputs import ResultFiles
from baton_common.scheduling.slo import SloLimits

FORMAT_VERSION = 1

_PANELS: dict[str, Callable[[Row], float | None]] = {
    "Within limits, %": lambda summary: 100 * summary["good_share"],
    "Output tokens a second": lambda summary: summary["output_tokens_per_second"],
    "First token p90, s": lambda summary: summary["ttft_s"] and summary["ttft_s"]["p90"],
    "Between tokens p90, s": lambda summary: summary["itl_s"] and summary["itl_s"]["p90"],
}


def report(outputs: ResultFiles, load: LoadSettings, limits: SloLimits, summaries: list[Summary]) -> None:
    chart = Chart([(each["name"], each["rate"] or 0, each) for each in summaries], "Requests a second", _PANELS)
    print_table(outputs.console, summaries)
    outputs.save(FORMAT_VERSION, {"load": load.describe(), "limits": asdict(limits), "results": summaries}, chart)
    if len(summaries) > 1:
        print_chart(outputs.console, chart)
