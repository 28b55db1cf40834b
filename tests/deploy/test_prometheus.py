"""The files in `deploy`, on a real Prometheus."""

import json
import math
import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from statistics import fmean

import httpx
import pytest

import baton
from deploy.grafana import dashboards
from tests.support.deployment import Process, eventually, free_port
from tests.support.models import random_prompt
from tests.support.programs import program

FILES = Path(__file__).parents[2] / "deploy" / "prometheus"


def dashboard_queries():
    panels = [panel for file in dashboards.FOLDER.glob("*.json") for panel in json.loads(file.read_text())["panels"]]
    return [(panel["title"], target["expr"]) for panel in panels for target in panel.get("targets", [])]


def test_the_committed_dashboards_are_what_the_code_makes():
    committed = {file: file.read_text() for file in dashboards.FOLDER.glob("*.json")}
    assert committed == dashboards.files(), "run `make dashboards`"


@pytest.mark.parametrize("check", ["check config prometheus.yml", "test rules alerts_test.yml"])
def test_promtool_passes(check):
    result = subprocess.run([program("promtool"), *check.split()], cwd=FILES, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_every_alert_has_a_test():
    alerts = set(re.findall(r"alert: (\w+)", (FILES / "alerts.yml").read_text()))
    assert alerts == set(re.findall(r"- alertname: (\w+)", (FILES / "alerts_test.yml").read_text()))


@pytest.fixture
def evaluate(deployment, tmp_path):
    """Evaluates a query, as Grafana would fill it in, on a Prometheus that scrapes the deployment."""
    shutil.copy(FILES / "alerts.yml", tmp_path)
    config = (FILES / "prometheus.yml").read_text().replace(":8000", f":{deployment.port}").replace(": 5s", ": 1s")
    (tmp_path / "prometheus.yml").write_text(config)
    address = f"127.0.0.1:{free_port()}"
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]

    def evaluate(query):
        query = query.replace("$job", "baton").replace("$__rate_interval", "10m")
        with suppress(httpx.TransportError):
            if (reply := http.get("/api/v1/query", params={"query": query})).status_code != 503:
                assert reply.status_code == 200, reply.text
                return {
                    tuple(each["metric"].values()): float(each["value"][1]) for each in reply.json()["data"]["result"]
                }
        return {}

    with (
        Process(flags, tmp_path / "prometheus.log", [program("prometheus")], cwd=tmp_path) as server,
        httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=60) as http,
    ):
        try:
            yield evaluate
        finally:
            server.kill()


@pytest.mark.slow
def test_every_query_has_data_and_the_first_token_agrees_with_the_client(deployment, evaluate):
    deployment.master()
    prefill = deployment.node("prefill", "--chunk-tokens=16", unhurried=True)
    deployment.node("decode")
    eventually(lambda: evaluate("sum(baton_nodes)") == {(): 2})  # so the counters have been seen at zero

    prompts = [random_prompt(200, seed) for seed in range(12)]
    results = baton.LLM(url=deployment.url).generate_batch(prompts, max_tokens=10, ignore_eos=True)
    eventually(lambda: evaluate("sum(baton_requests_ended_total)") == {(): len(prompts)})

    queries = dashboard_queries()
    assert len(queries) > 25
    for title, query in queries:
        values = evaluate(query).values()
        assert values, title
        assert all(map(math.isfinite, values)), title
    exported = {sample.name for sample in deployment.metrics().samples}
    assert set(re.findall(r"baton_\w+", (FILES / "alerts.yml").read_text())) <= exported

    # The client's time also has the way there and back, and a bucket's bounds are up to 1.5x apart.
    measured = sorted(result.ttft_s for result in results)
    percentiles = [evaluate(query)[()] for title, query in queries if title == "Time to first token"]
    for shown, seen in zip(percentiles, (measured[5], measured[10], measured[11]), strict=True):
        assert 1 / 1.6 < shown / seen < 1.5
    queue_s, prefill_s, _ = (evaluate(query)[()] for title, query in queries if title == "Where a request's start goes")
    assert queue_s + prefill_s == pytest.approx(fmean(measured), rel=0.15)

    prefill.kill()
    (kv_use,) = (query for title, query in queries if title == "KV use")
    eventually(lambda: [node.partition("-")[0] for (node,) in evaluate(kv_use)] == ["decode"])
