"""`baton status`: prints a cluster's nodes, load and latencies."""

import json
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from baton import BatonError
from baton.client.api_client import ApiClient
from baton.terminal.text import duration, one_line


async def show_status(server: ApiClient, model: str | None, *, as_json: bool) -> bool:
    """Prints the status, and returns whether the cluster can serve."""
    try:
        cluster, activity = await server.get("/cluster"), await server.get("/cluster/activity")
    except BatonError as error:
        if error.status != 404:
            raise
        cluster = activity = {}
    if "nodes" not in cluster or "last_minute" not in activity:
        raise BatonError(f"The server at {server.url} is not a Baton master.")
    if model not in (None, *(names := [each["model"] for each in cluster["models"]])):
        raise BatonError(f"The server at {server.url} runs {' and '.join(names)}, not {model!r}.")
    status = {"url": server.url, "problem": await _problem(server), **cluster}
    status |= {name: activity[name] for name in ("limits", "last_minute")}
    if as_json:
        print(json.dumps(status, indent=2))
    else:
        _print(status)
    return status["problem"] is None


async def _problem(server: ApiClient) -> str | None:
    try:
        await server.get("/health")
    except BatonError as error:
        return str(error)
    return None


def _print(status: dict[str, Any]) -> None:
    console, minute = Console(markup=False, emoji=False, highlight=False), status["last_minute"]
    state = f"is not ready. {status['problem']}" if status["problem"] else "is ready."
    engine = "" if status.get("backend") in (None, "baton") else f" on {status['backend']}"
    console.print(one_line(f"{status['model']}{engine} at {status['url']} {state}"), style="bold", soft_wrap=True)

    numbers = (Column(name, justify="right") for name in ("Running", "Waiting", "Pages held"))
    nodes = Table(Column("Node", no_wrap=True), "Role", "Host", *numbers, box=box.SIMPLE_HEAD, pad_edge=False)
    if has_several := len(status["models"]) > 1:
        nodes.add_column("Model")
    for node in status["nodes"]:
        role, pages = node["role"] + (", draining" if node["draining"] else ""), node["pages"]
        cells = node["id"], role, node["host"], node["running"] - node["waiting"], node["waiting"]
        held, model = f"{pages['held']:,} of {pages['total']:,}", [node["model"]] * has_several
        nodes.add_row(*(one_line(str(cell)) for cell in (*cells, held, *model)))
    console.print(nodes)

    judged = minute["met"] + minute["missed"]
    console.print(f"Queued now: {sum(each['queued'] for each in status['models'])}")
    console.print(f"Last minute: {minute['met']} of {judged} requests within the SLO, ", end="")
    console.print(f"{minute['tokens_per_second']:.1f} tokens a second")
    if minute["prompt_tokens"]:
        console.print(f"Cached: {minute['cached_tokens'] / minute['prompt_tokens']:.0%} of prompt tokens")
    for title, name in (("TTFT", "ttft_s"), ("ITL", "itl_s")):
        if minute[name]:
            percentiles = ", ".join(f"{key} {duration(seconds)}" for key, seconds in minute[name].items())
            console.print(f"{title}: {percentiles} (SLO {duration(status['limits'][name])})")
