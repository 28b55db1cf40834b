"""The `baton plan` command, and `baton profile`, which measures the node speed that it simulates."""

import asyncio
import sys
from dataclasses import asdict, replace
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from baton import AsyncLLM
from baton.bench.settings import TrafficSettings
from baton.cli.bench import JsonFile, PlotFile
from baton.cli.target import ApiClientSettings, LocalClusterSettings, MasterUrl, master_url, model_argument
from baton.flags import option, with_settings
from baton_common.errors import SetupError
from baton_common.settings import RoutingSettings

if TYPE_CHECKING:
    from baton.plan.case import RoleSplit

app = typer.Typer()

_PANEL = "Size a cluster"
_POISSON_REQUESTS = 1000


@app.command(rich_help_panel=_PANEL)
@with_settings
def profile(
    connection: ApiClientSettings,
    launch: LocalClusterSettings,
    model: Annotated[str | None, model_argument()] = None,
    url: MasterUrl = None,
    no_load: Annotated[bool, option("no_load", "", "Send no requests; use the step times of past traffic.")] = False,
    json_file: Annotated[Path, option("output", "FILE", "Where to write the profile; - is stdout.", "-o")] = Path("-"),
) -> None:
    """Measure a node's prefill and decode speed, as a profile for `baton plan`."""
    from baton.plan.profile import FORMAT_VERSION
    from baton.plan.profiling import profile_of_traffic, profile_under_load
    from baton.terminal.result_files import BenchReportFiles

    outputs = BenchReportFiles(json_file)
    with master_url(url, model, launch, connection.api_key) as master:
        server = connection.server_at(master)
        if no_load:
            measured = asyncio.run(profile_of_traffic(server))
        else:
            print("Timing prompts and streams of several sizes.", file=sys.stderr)
            llm = AsyncLLM(model if url else None, url=master, **asdict(connection))
            measured = asyncio.run(profile_under_load(server, llm))
        outputs.save(FORMAT_VERSION, measured.model_dump(exclude_unset=True))


@app.command(rich_help_panel=_PANEL)
@with_settings
def plan(
    traffic: TrafficSettings,
    routing: RoutingSettings,
    profile_file: Annotated[Path, option("profile", "FILE", "A node's speed: from baton profile, or written by hand.")],
    nodes: Annotated[
        list[str] | None,
        option("nodes", "N[,N...]", "Try every split of so many nodes. Default: the fewest that will do."),
    ] = None,
    splits: Annotated[
        list[str] | None, option("split", "P+D|N[,...]", "Try these: prefill+decode, or so many unified nodes.")
    ] = None,
    no_prefix_cache: Annotated[bool, option("no_prefix_cache", "", "Simulate nodes without a prefix cache.")] = False,
    exhaustive: Annotated[bool, option("exhaustive", "", "Simulate all of a long load on every split.")] = False,
    json_file: JsonFile = None,
    plot_file: PlotFile = None,
) -> None:
    """Simulate a load on each prefill/decode split, and recommend one. --rate sends 1,000 requests by default."""
    from baton.plan import report
    from baton.plan.case import RoleSplit, SimulationCase
    from baton.plan.profile import read_profile
    from baton.plan.sweep import candidates_for, sweep
    from baton.terminal.charts import print_chart
    from baton.terminal.result_files import BenchReportFiles

    if not (traffic.trace or traffic.rate):
        raise SetupError("Give a load: --trace FILE, or --rate with --prompt-tokens and --output-tokens.")
    if not traffic.trace:
        traffic = replace(traffic, requests=traffic.requests or _POISSON_REQUESTS)
    node, outputs = read_profile(profile_file), BenchReportFiles(json_file, plot_file)
    given, cases = _splits(_listed(nodes), _listed(splits)), []
    for load in traffic.loads().items():
        case = SimulationCase(RoleSplit(), *load, node, routing, not no_prefix_cache)
        chosen = given or candidates_for(case)
        if routing.auto_balance:
            chosen |= {RoleSplit.even(split.nodes)._replace(balanced=True) for split in chosen if split.nodes > 2}
        cases += [replace(case, split=each) for each in sorted(chosen, key=attrgetter("nodes", "balanced", "prefill"))]
    outcomes = sweep(cases, exhaustive=exhaustive)

    report.print_tables(outputs.console, outcomes)
    if (chart := report.chart_of(outcomes)).has_curves:
        print_chart(outputs.console, chart)
    outputs.console.print("", *report.advice(outcomes, routing.limits), sep="\n", soft_wrap=True)
    inputs = {"load": traffic.describe(), "routing": asdict(routing), "profile": node.model_dump(exclude_unset=True)}
    outputs.save(report.FORMAT_VERSION, {**inputs, "results": outcomes}, chart)


def _listed(texts: list[str] | None) -> list[str]:
    return [part.strip() for text in texts or [] for part in text.split(",")]


def _splits(counts: list[str], given: list[str]) -> set["RoleSplit"]:
    from baton.plan.case import MAX_NODES, RoleSplit

    if wrong := [text for text in counts if text not in map(str, range(1, MAX_NODES + 1))]:
        raise SetupError(f"--nodes takes whole numbers from 1 to {MAX_NODES}, not {wrong[0]!r:.50}.")
    return {split for text in counts for split in RoleSplit.all_of(int(text))} | set(map(RoleSplit.parse, given))
