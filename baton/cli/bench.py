"""The `baton bench` command."""

import asyncio
import re
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer

from baton.bench.settings import BenchLoadSettings
from baton.bench.target import BenchTarget
from baton.cli.passthrough import PassthroughCliCommand
from baton.cli.target import ApiClientSettings, LocalClusterSettings, master_url, model_argument
from baton.flags import option, with_settings
from baton.terminal.files import json_object
from baton_common.settings import SloSettings

app = typer.Typer()

JsonFile = Annotated[Path | None, option("output", "FILE", "Also write the results as JSON; - is stdout.", "-o")]
PlotFile = Annotated[Path | None, option("plot", "FILE", "Also plot the curves, as .png, .svg or .pdf.")]


@app.command(rich_help_panel="Use a cluster", cls=PassthroughCliCommand)
@with_settings
def bench(
    load: BenchLoadSettings,
    slo: SloSettings,
    connection: ApiClientSettings,
    launch: LocalClusterSettings,
    model: Annotated[str | None, model_argument("The model to start. Default with --url: the first listed.")] = None,
    urls: Annotated[
        list[str] | None, option("url", "[NAME=]URL", "A server; repeat to compare. Default: start a cluster.")
    ] = None,
    extra_bodies: Annotated[
        list[str] | None,
        option("extra_body", "FILE|JSON", "More fields for each request; null removes one. Repeat to compare."),
    ] = None,
    timeout: Annotated[float, option("timeout", "SECONDS", "Longest that a request may stall.", min=0.001)] = 600,
    json_file: JsonFile = None,
    plot_file: PlotFile = None,
) -> None:
    """Measure the TTFT, ITL, throughput and goodput of any OpenAI-compatible server."""
    from baton.bench.report import report
    from baton.bench.runner import BenchRun
    from baton.terminal.result_files import BenchReportFiles

    loads, outputs = load.loads(), BenchReportFiles(json_file, plot_file)
    bodies = [json_object(body, "--extra-body") for body in extra_bodies or ["{}"]]
    with ExitStack() as stack:
        servers = urls or [f"baton={stack.enter_context(master_url(None, model, launch, connection.api_key))}"]
        benchmark = BenchRun(_targets(servers, bodies, connection, timeout), loads)
        try:
            asyncio.run(benchmark.run(model if urls else None, load.rounds, load.concurrency))
        finally:  # after Ctrl-C too
            if summaries := benchmark.summaries(slo.limits):
                report(outputs, load, slo.limits, summaries)
    raise typer.Exit(1 if any(summary["failed"] == summary["requests"] for summary in summaries) else 0)


def _targets(
    urls: list[str], bodies: list[dict[str, Any]], connection: ApiClientSettings, idle_timeout_s: float
) -> list[BenchTarget]:
    """One target for each server and extra body, with a name that tells it from the others."""
    targets, uses = [], Counter[str]()
    for given in urls:
        named = re.fullmatch(r"([^=/?]+)=(.+)", given)
        server = connection.server_at(named[2] if named else given)
        for body in bodies:
            name = named[1] if named else server.url.partition("://")[2]
            if len(bodies) > 1:
                differences = [
                    key if isinstance(value, dict | list) else f"{key}={value}"
                    for key, value in body.items()
                    if any(other.get(key) != value for other in bodies)
                ]
                name = f"{name if len(urls) > 1 else ''} {' '.join(differences) or 'plain'}".strip()
            uses[name] += 1
            targets.append(
                BenchTarget(name if uses[name] == 1 else f"{name} ({uses[name]})", server, body, idle_timeout_s)
            )
    return targets
