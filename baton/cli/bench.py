"""`baton bench`."""

import asyncio
import re
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer

from baton.bench.settings import LoadSettings
from baton.bench.target import BenchTarget
from baton.cli.passthrough import PassthroughCommand
from baton.cli.target import ConnectionSettings, LaunchSettings, master_url, model_argument
from baton.flags import option, with_settings
from baton.terminal.files import json_object
from baton_common.settings import LimitSettings

app = typer.Typer()

JsonFile = Annotated[
    Path | None, option("output", "FILE", "Write the results as JSON too; - is standard output.", "-o")
]
PlotFile = Annotated[Path | None, option("plot", "FILE", "Draw the curves as .png, .svg or .pdf too.")]


@app.command(rich_help_panel="Use a cluster", cls=PassthroughCommand)
@with_settings
def bench(
    load: LoadSettings,
    slo: LimitSettings,
    connection: ConnectionSettings,
    launch: LaunchSettings,
    model: Annotated[
        str | None, model_argument("The model to start a cluster with. At --url, the first listed by default.")
    ] = None,
    urls: Annotated[
        list[str] | None, option("url", "[NAME=]URL", "A server; repeat it to compare. Without it, one is started.")
    ] = None,
    extra_bodies: Annotated[
        list[str] | None,
        option("extra_body", "FILE|JSON", "More fields for each request; null takes one out. Repeat it to compare."),
    ] = None,
    timeout: Annotated[
        float, option("timeout", "SECONDS", "Silence after which a request has failed.", min=0.001)
    ] = 600,
    json_file: JsonFile = None,
    plot_file: PlotFile = None,
) -> None:
    """Measure the latency, throughput and goodput of any OpenAI-compatible server."""
    from baton.bench.report import report
    from baton.bench.runner import BenchRun
    from baton.terminal.outputs import ResultFiles

    loads, outputs = load.loads(), ResultFiles(json_file, plot_file)
    bodies = [json_object(body, "--extra-body") for body in extra_bodies or ["{}"]]
    with ExitStack() as stack:
        servers = urls or [f"baton={stack.enter_context(master_url(None, model, launch, connection.api_key))}"]
        trial = BenchRun(_subjects(servers, bodies, connection, timeout), loads)
        try:
            asyncio.run(trial.run(model if urls else None, load.rounds, load.concurrency))
        finally:  # after Ctrl-C too
            if summaries := trial.summaries(slo.limits):
                report(outputs, load, slo.limits, summaries)
    raise typer.Exit(1 if any(summary["failed"] == summary["requests"] for summary in summaries) else 0)


def _subjects(
    urls: list[str], bodies: list[dict[str, Any]], connection: ConnectionSettings, silence_s: float
) -> list[BenchTarget]:
    """Each server with each body, under a name that tells it from the others."""
    subjects, uses = [], Counter[str]()
    for given in urls:
        named = re.fullmatch(r"([^=/?]+)=(.+)", given)
        server = connection.server_at(named[2] if named else given)
        for body in bodies:
            name = named[1] if named else server.url.partition("://")[2]
            if len(bodies) > 1:
                own = [
                    key if isinstance(value, dict | list) else f"{key}={value}"
                    for key, value in body.items()
                    if any(other.get(key) != value for other in bodies)
                ]
                name = f"{name if len(urls) > 1 else ''} {' '.join(own) or 'plain'}".strip()
            uses[name] += 1
            subjects.append(BenchTarget(name if uses[name] == 1 else f"{name} ({uses[name]})", server, body, silence_s))
    return subjects
