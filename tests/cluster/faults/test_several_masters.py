import os
from contextlib import ExitStack

import pytest

from tests.support.deployment import PATIENCE_S, UNHURRIED, Deployment, eventually, free_port, frozen
from tests.support.models import random_prompt
from tests.support.streams import Stream

PROMPT = random_prompt(100)


@pytest.fixture
def masters(tiny_model, tmp_path_factory):
    with ExitStack() as stack:
        yield [stack.enter_context(Deployment(tiny_model, tmp_path_factory.mktemp("master"))) for _ in range(2)]


@pytest.mark.slow
def test_any_master_serves_a_drain_asks_them_all_and_a_lost_one_costs_only_its_own_streams(masters, unified):
    first, second = masters
    first.master("--node-timeout=5"), second.master()
    # The second master is named twice, under two addresses.
    first.node("prefill", f"--master={second.url}", f"--master=localhost:{second.port}", unhurried=True)
    variables = os.environ | {"BATON_MASTER": f"{first.url},{second.url}"}
    first.run("decode", first.model, "--threads=1", env=variables, program=UNHURRIED)
    first.wait_for_nodes(2), second.wait_for_nodes(2)

    with Stream(first, PROMPT, seed=1) as doomed, Stream(second, PROMPT, seed=2) as spared:
        doomed.goes_on(), spared.goes_on()
        assert second.command("drain", first.nodes("decode")[0]["id"]).returncode == 0
        first.wait_for_nodes(1)
        doomed.goes_on(), spared.goes_on()
        assert [master.metric("moves_total") for master in masters] == [1, 1]
        assert first.metric("failovers_total") == 0

        with frozen(first.processes[0].pid):
            eventually(lambda: second.nodes()[0]["running"] == 1)
            spared.goes_on()
        doomed.goes_on()
        doomed.assert_same_as_on(unified)
        with first.connect(PROMPT, max_tokens=20000):
            eventually(lambda: first.metric("requests_ended_total") and second.nodes()[0]["running"] == 2)
            first.processes[0].kill()
            eventually(lambda: second.nodes()[0]["running"] == 1)
        spared.goes_on()
        assert second.metric("failovers_total") == 0
        spared.assert_same_as_on(unified)
    second.wait_until_clean()


@pytest.mark.slow
def test_nodes_find_masters_through_a_config_server_and_serve_on_without_it(masters, unified, monkeypatch):
    monkeypatch.setenv("BATON_CLUSTER_TOKEN", "secret")
    (first, second), port = masters, free_port()
    flag = f"--config-server=http://127.0.0.1:{port}"
    server = first.run("config-server", f"--port={port}")
    first.master(flag)
    first.run("unified", first.model, "--threads=1", flag)
    first.wait_for_nodes(1)

    strangers = (
        first.run("unified", first.model, flag, "--cluster-token=wrong"),
        second.master(flag, "--cluster-token=wrong"),
    )
    for stranger in strangers:
        assert stranger.wait(PATIENCE_S) == 1
        assert "The config server refused this process: the cluster token differs" in stranger.log

    server.kill()
    second.master(flag)
    second.wait_for_nodes(0)
    assert first.complete(PROMPT) == unified.complete(PROMPT)

    server = first.run("config-server", f"--port={port}")
    second.wait_for_nodes(1)
    assert second.complete(PROMPT) == first.complete(PROMPT)
    server.terminate()
    assert server.wait(PATIENCE_S) == 0
