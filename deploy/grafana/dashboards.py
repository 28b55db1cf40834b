"""`python -m deploy.grafana.dashboards` writes the JSON files beside this one.

Each master counts its own requests, so those are summed. All of them report the same nodes, so there it is max.
"""

from pathlib import Path
from string import ascii_uppercase
from typing import Any

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as kinds
from grafana_foundation_sdk.models import dashboard as board

FOLDER = Path(__file__).parent

_SOURCE = kinds.DataSourceRef(type_val="prometheus", uid="${datasource}")


def series(metric: str, *matchers: str) -> str:
    selector = ", ".join(['job="$job"', *matchers])
    return f"baton_{metric}{{{selector}}}"


def rate(metric: str, *matchers: str) -> str:
    return f"rate({series(metric, *matchers)}[$__rate_interval])"


def percentile(histogram: str, percent: int) -> str:
    return f"histogram_quantile({percent / 100}, sum by (le) ({rate(f'{histogram}_bucket')}))"


def percentiles(histogram: str) -> dict[str, str]:
    return {f"p{percent}": percentile(histogram, percent) for percent in (50, 90, 99)}


def mean(histogram: str) -> str:
    return f"sum({rate(f'{histogram}_sum')}) / sum({rate(f'{histogram}_count')})"


def _query(letter: str, legend: str, query: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().ref_id(letter).expr(query).legend_format(legend)


def _described(panel: Any, title: str, unit: str, description: str) -> Any:
    return panel.title(title).unit(unit).description(description).datasource(_SOURCE).min(0)


def figure(title: str, unit: str, description: str, query: str) -> Any:
    """Of this instant, so that a master that is down does not leave its last good value standing."""
    plain = dashboard.FieldColor().mode(board.FieldColorModeId.FIXED).fixed_color("blue")
    panel = stat.Panel().span(4).height(4).reduce_options(common.ReduceDataOptions().calcs(["last"]))
    panel.color_scheme(plain).with_target(_query("A", title, query).instant())
    return _described(panel, title, unit, description)


def chart(title: str, unit: str, description: str, queries: dict[str, str], *, stacked: bool = False) -> Any:
    legend = common.VizLegendOptions().show_legend(True).placement(kinds.LegendPlacement.BOTTOM)
    panel = timeseries.Panel().span(8).height(8).legend(legend.display_mode(kinds.LegendDisplayMode.LIST))
    panel.tooltip(common.VizTooltipOptions().mode(kinds.TooltipDisplayMode.MULTI))
    if stacked:
        panel.stacking(common.StackingConfig().mode(kinds.StackingMode.NORMAL)).fill_opacity(40)
    for letter, (name, query) in zip(ascii_uppercase, queries.items(), strict=False):
        panel.with_target(_query(letter, name, query))
    return _described(panel, title, unit, description)


def _dashboard(title: str, uid: str, rows: dict[str, list[Any]]) -> dashboard.Dashboard:
    source = dashboard.DatasourceVariable("datasource").label("Prometheus").type("prometheus")
    job = dashboard.QueryVariable("job").label("Cluster").datasource(_SOURCE).query("label_values(baton_nodes, job)")
    made = dashboard.Dashboard(title).uid(uid).tags(["baton"]).refresh("10s").time("now-30m", "now")
    made.tooltip(board.DashboardCursorSync.CROSSHAIR)
    made.with_variable(source).with_variable(job.refresh(board.VariableRefresh.ON_TIME_RANGE_CHANGED))
    made.link(dashboard.DashboardLink("Baton").type(board.DashboardLinkType.DASHBOARDS).tags(["baton"]))
    for name, panels in rows.items():
        made.with_row(dashboard.Row(name))
        for panel in panels:
            made.with_panel(panel)
    return made


def requests() -> dashboard.Dashboard:
    met, judged = rate("slo_requests_total", 'result="met"'), rate("slo_requests_total")
    share, generated = f"sum({met}) / sum({judged})", f"sum({rate('tokens_generated_total')})"
    ttft, itl = "time_to_first_token_seconds", "inter_token_latency_seconds"
    limits = "Requests that met --ttft-slo and --itl-slo. One that failed or found the queue full has not."
    hits = f"sum({rate('cached_tokens_total')}) / sum({rate('request_prompt_tokens_sum')})"
    drafted, accepted = f"max({rate('tokens_drafted_total')})", f"sum({rate('tokens_accepted_total')})"
    stages = {"queue": "queue_time", "prefill": "prefill_time", "transfer": "kv_transfer"}
    failures = rate("requests_ended_total", 'outcome=~"error|rejected"')
    now = [
        figure("Within limits", "percentunit", limits, share),
        figure("First token, p90", "s", "From a request's arrival.", percentile(ttft, 90)),
        figure("Between tokens, p90", "s", "Of all gaps.", percentile(itl, 90)),
        figure("Tokens a second", "short", "Of answers.", generated),
        figure("Queued", "short", "Prompts that no node has begun.", f"sum({series('queued_requests')})"),
        figure("Nodes", "short", "Of all roles.", f"sum(max by (role) ({series('nodes')}))"),
    ]
    latency = [
        chart("Time to first token", "s", "From a request's arrival.", percentiles(ttft)),
        chart(
            "Where a request's start goes",
            "s",
            "Means of requests that have ended. Queue and prefill come before the first token. The transfer is what "
            "computing did not hide, and delays the second.",
            {stage: mean(f"{name}_seconds") for stage, name in stages.items()},
            stacked=True,
        ),
        chart("Time between tokens", "s", "Of all gaps.", percentiles(itl)),
    ]
    traffic = [
        chart("Share within limits", "percentunit", limits, {"within limits": share}).max(1),
        chart(
            "Tokens a second",
            "short",
            "Those of answers, and all that each role runs through the model.",
            {"answers": generated, "computed by {{role}}": f"max by (role) ({rate('tokens_computed_total')})"},
        ),
        chart(
            "Requests",
            "reqps",
            "By how they ended.",
            {"{{outcome}}": f"sum by (outcome) ({rate('requests_ended_total')})"},
            stacked=True,
        ),
        chart("Prefix cache", "percentunit", "The share of prompt tokens that were cached.", {"cached": hits}).max(1),
        chart(
            "Tokens a step",
            "none",
            "Of an answer. Speculation raises it above 1.",
            {"tokens a step": f"{generated} / ({generated} - {accepted})"},
        ),
        chart("Guesses", "ops", "Those that speculation tried.", {"tried": drafted, "right": accepted}),
    ]
    trouble = [
        chart("Errors", "reqps", "error is 5xx, and rejected 4xx.", {"{{outcome}}": f"sum by (outcome) ({failures})"}),
        chart(
            "Failovers",
            "ops",
            "Prompts taken back from a lost node, and moved with their KV.",
            {"failovers": f"sum({rate('failovers_total')})", "moves": f"sum({rate('moves_total')})"},
        ),
        chart(
            "Pre-emptions",
            "ops",
            "Streams that lost their pages to older ones.",
            {"pre-emptions": f"max({rate('preemptions_total')})"},
        ),
    ]
    rows = {"Now": now, "Latency": latency, "Traffic": traffic, "Trouble": trouble}
    return _dashboard("Baton: requests", "baton-requests", rows)


def nodes() -> dashboard.Dashboard:
    def by_node(metric: str, *matchers: str) -> str:
        return f"max by (node) ({series(metric, *matchers)})"

    held, pool = by_node("node_pages", 'state="held"'), f"sum by (node) (max by (node, state) ({series('node_pages')}))"
    load = [
        chart("KV use", "percentunit", "The share of its pages that are held.", {"{{node}}": f"{held} / {pool}"}).max(
            1
        ),
        chart("Sequences", "short", "One for each choice.", {"{{node}}": by_node("node_running")}),
        chart("Waiting", "short", "For their turn or for pages.", {"{{node}}": by_node("node_waiting")}),
    ]
    transfers = [
        chart("Transfer rate", "Bps", "Committed KV.", {"KV": f"sum({rate('kv_transfer_bytes_total')})"}),
        chart(
            "Transfers",
            "ops",
            "Decode computes a prompt itself when little of it is new, or when it cannot be handed off.",
            {
                "{{transport}}": f"sum by (transport) ({rate('kv_transfers_total')})",
                "broken": f"sum({rate('kv_transfer_failures_total')})",
                "computed on decode": f"sum({rate('local_prefills_total')})",
            },
        ),
        chart(
            "Nodes",
            "short",
            "By role, and how many the load calls for.",
            {
                "{{role}}": f"max by (role) ({series('nodes')})",
                "{{role}} wanted": f"max by (role) ({series('nodes_wanted')})",
            },
        ),
    ]
    ranks = [
        chart(
            title,
            "percentunit",
            description,
            {"{{node}} rank {{rank}}": f"max by (node, rank) ({rate('rank_step_seconds_total', part)})"},
        ).max(1)
        for title, part, description in [
            ("Computing", 'part="compute"', "The share of each rank's time that it computes."),
            ("Communicating", 'part="communication"', "The share that it spends on, or waiting for, the other ranks."),
        ]
    ]
    return _dashboard("Baton: nodes", "baton-nodes", {"Load": load, "Transfers": transfers, "Ranks": ranks})


def files() -> dict[Path, str]:
    encoder = JSONEncoder(sort_keys=True, indent=2)
    return {FOLDER / f"{make.__name__}.json": encoder.encode(make().build()) + "\n" for make in (requests, nodes)}


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)
