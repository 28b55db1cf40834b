"""`python -m deploy.grafana.dashboards` writes the JSON files beside this one.

Each master counts its own requests, so request metrics are summed. All masters report the same nodes, so node
metrics take the max.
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
    """A stat panel. Its query is instant, so that a master that is down does not leave its last value standing."""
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
    limits = "Requests that met --ttft-slo and --itl-slo. One that failed or found the queue full is a miss."
    hits = f"sum({rate('cached_tokens_total')}) / sum({rate('request_prompt_tokens_sum')})"
    drafted, accepted = f"max({rate('tokens_drafted_total')})", f"sum({rate('tokens_accepted_total')})"
    stages = {"queue": "queue_time", "prefill": "prefill_time", "transfer": "kv_transfer"}
    failures = rate("requests_ended_total", 'outcome=~"error|rejected"')
    now = [
        figure("Within SLOs", "percentunit", limits, share),
        figure("TTFT, p90", "s", "TTFT, from a request's arrival.", percentile(ttft, 90)),
        figure("ITL, p90", "s", "ITL, over all output tokens.", percentile(itl, 90)),
        figure("Tokens a second", "short", "Output tokens.", generated),
        figure("Queued", "short", "Requests that no node has begun.", f"sum({series('queued_requests')})"),
        figure("Nodes", "short", "Nodes of all roles.", f"sum(max by (role) ({series('nodes')}))"),
    ]
    latency = [
        chart("Time to first token", "s", "TTFT, from a request's arrival.", percentiles(ttft)),
        chart(
            "Where a request's start goes",
            "s",
            "Means over finished requests. Queue and prefill come before the first token. Transfer is the part of the "
            "KV transfer that prefill did not overlap, and delays the second token.",
            {stage: mean(f"{name}_seconds") for stage, name in stages.items()},
            stacked=True,
        ),
        chart("Inter-token latency", "s", "ITL, over all output tokens.", percentiles(itl)),
    ]
    traffic = [
        chart("Share within SLOs", "percentunit", limits, {"within limits": share}).max(1),
        chart(
            "Tokens a second",
            "short",
            "Output tokens, and all tokens that each role runs through the model.",
            {"answers": generated, "computed by {{role}}": f"max by (role) ({rate('tokens_computed_total')})"},
        ),
        chart(
            "Requests",
            "reqps",
            "Finished requests, by outcome.",
            {"{{outcome}}": f"sum by (outcome) ({rate('requests_ended_total')})"},
            stacked=True,
        ),
        chart("Prefix cache", "percentunit", "The share of prompt tokens that were cached.", {"cached": hits}).max(1),
        chart(
            "Tokens a step",
            "none",
            "Output tokens of a request in each step. Speculative decoding raises it above 1.",
            {"tokens a step": f"{generated} / ({generated} - {accepted})"},
        ),
        chart(
            "Draft tokens", "ops", "Draft tokens, proposed and accepted.", {"proposed": drafted, "accepted": accepted}
        ),
    ]
    trouble = [
        chart("Errors", "reqps", "error is 5xx, and rejected 4xx.", {"{{outcome}}": f"sum by (outcome) ({failures})"}),
        chart(
            "Failovers",
            "ops",
            "Requests restarted after a node was lost, and requests migrated with their KV.",
            {"failovers": f"sum({rate('failovers_total')})", "migrations": f"sum({rate('moves_total')})"},
        ),
        chart(
            "Preemptions",
            "ops",
            "Requests that lost their KV pages to older ones.",
            {"preemptions": f"max({rate('preemptions_total')})"},
        ),
    ]
    rows = {"Now": now, "Latency": latency, "Traffic": traffic, "Trouble": trouble}
    return _dashboard("Baton: requests", "baton-requests", rows)


def nodes() -> dashboard.Dashboard:
    def by_node(metric: str, *matchers: str) -> str:
        return f"max by (node) ({series(metric, *matchers)})"

    held, pool = by_node("node_pages", 'state="held"'), f"sum by (node) (max by (node, state) ({series('node_pages')}))"
    load = [
        chart("KV use", "percentunit", "The share of KV pages in use.", {"{{node}}": f"{held} / {pool}"}).max(1),
        chart("Sequences", "short", "A request has one for each choice.", {"{{node}}": by_node("node_running")}),
        chart("Waiting", "short", "Sequences that wait for a step or pages.", {"{{node}}": by_node("node_waiting")}),
    ]
    transfers = [
        chart("Transfer rate", "Bps", "KV bytes committed.", {"KV": f"sum({rate('kv_transfer_bytes_total')})"}),
        chart(
            "Transfers",
            "ops",
            "A decode node prefills a prompt itself when little of it is new, or when it cannot be handed off.",
            {
                "{{transport}}": f"sum by (transport) ({rate('kv_transfers_total')})",
                "broken": f"sum({rate('kv_transfer_failures_total')})",
                "computed on decode": f"sum({rate('local_prefills_total')})",
            },
        ),
        chart(
            "Nodes",
            "short",
            "Nodes of each role, and how many the load calls for.",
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
            ("Communicating", 'part="communication"', "The share of each rank's time in communication or waiting."),
        ]
    ]
    return _dashboard("Baton: nodes", "baton-nodes", {"Load": load, "Transfers": transfers, "Ranks": ranks})


def files() -> dict[Path, str]:
    encoder = JSONEncoder(sort_keys=True, indent=2)
    return {FOLDER / f"{make.__name__}.json": encoder.encode(make().build()) + "\n" for make in (requests, nodes)}


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)
