"""Drains, restarts and shutdowns, under load."""

import signal
import threading

import psutil
import pytest

from tests.support.deployment import PATIENCE_S, eventually, frozen
from tests.support.models import KV_BYTES_PER_TOKEN, random_prompt
from tests.support.streams import Stream

PROMPT = random_prompt(480)  # whole pages, of either size


def test_sigterm_migrates_every_choice_with_its_kv_and_nothing_is_computed_twice(deployment, unified):
    deployment.master()
    deployment.node("prefill", "--page-size=48")
    decode = deployment.node("decode", unhurried=True)
    deployment.wait_for_nodes(2)
    requests = [{"n": 3, "frequency_penalty": 0.2}, {"structured_outputs": {"regex": "([a-c]+ [0-9]+ ){400}"}}]
    answers = [deployment.background.submit(deployment.choices, PROMPT, max_tokens=800, **each) for each in requests]
    eventually(lambda: deployment.nodes("decode")[0]["running"] == 4 and not deployment.metric("node_transfers"))
    before = deployment.metrics()
    decode.terminate()
    assert decode.wait(PATIENCE_S) == 0

    assert [answer.result() for answer in answers] == [unified.choices(PROMPT, max_tokens=800, **r) for r in requests]
    deployment.wait_until_clean()
    after = deployment.metrics()
    assert (after.sum("moves_total"), after.sum("failovers_total")) == (2, 0)
    moved = (after.sum("kv_transfer_bytes_total") - before.sum("kv_transfer_bytes_total")) / KV_BYTES_PER_TOKEN
    computed = after.sum("tokens_computed_total", role="prefill") - 2 * len(PROMPT)
    assert moved + computed == 4 * 799, "the prompts are in prefill's cache, and do not travel back"


@pytest.mark.slow
def test_the_only_node_keeps_its_streams_until_another_joins_or_its_time_is_up(deployment, unified):
    deployment.master("--failover-timeout=0")
    first = deployment.node("unified", "--drain-timeout=170", unhurried=True)
    second = deployment.node("unified", "--drain-timeout=1", unhurried=True)
    with frozen(second.pid):
        deployment.wait_for_nodes(1)
        (stream := Stream(deployment, PROMPT)).open()
        stream.goes_on()
        first.terminate()
        eventually(lambda: deployment.nodes()[0]["draining"])
        stream.goes_on()
        assert deployment.post(PROMPT).status_code == 503
    assert first.wait(PATIENCE_S) == 0
    stream.goes_on()
    assert deployment.metric("moves_total") == 1

    second.terminate()
    assert (second.wait(PATIENCE_S), stream.reader.result()["code"]) == (0, "no_node_available")


@pytest.mark.slow
def test_serve_replaces_drained_and_dead_children_and_no_request_fails(deployment, unified):
    launcher, done = deployment.serve().processes[0], threading.Event()

    def load(seed):
        expected, served = unified.complete(PROMPT, seed=seed, max_tokens=100), 0
        while not done.wait(0.3):
            assert deployment.complete(PROMPT, seed=seed, max_tokens=100, stream=True) == expected
            served += 1
        return served

    clients = [deployment.background.submit(load, seed) for seed in range(2)]
    try:
        for node in deployment.nodes():
            result = deployment.command("drain", node["id"])
            assert (result.returncode, result.stdout) == (0, f"{node['id']} has left the cluster.\n"), result.stderr
            assert node["id"] not in [each["id"] for each in deployment.nodes()]
            deployment.wait_for_nodes(2)
        assert deployment.metric("failovers_total") == 0

        (node,) = deployment.nodes("decode")
        psutil.Process(node["pid"]).kill()
        deployment.wait_for_nodes(2, without=node["id"])
    finally:
        done.set()
    assert min(client.result() for client in clients) > 1

    master = next(child for child in psutil.Process(launcher.pid).children() if "master" in child.cmdline())
    master.kill()
    eventually(lambda: not master.is_running())
    deployment.wait_for_nodes(2)
    assert deployment.complete(PROMPT) == unified.complete(PROMPT)
    assert "The master process was ended by a signal (Killed). It starts again in 0.5 s." in launcher.log

    # SIGTERM lets a running request finish, and takes no new one.
    with frozen(deployment.nodes("decode")[0]["pid"]):
        answer = deployment.submit(PROMPT, stream=True)
        eventually(lambda: deployment.metric("requests_total") == 2 and deployment.metric("queued_requests"))
        launcher.send_signal(signal.SIGTERM)
        eventually(lambda: deployment.http.get("/health").status_code == 503)
        refusal = deployment.post(PROMPT)
        assert (refusal.status_code, refusal.json()["error"]["code"]) == (503, "shutting_down")
    assert answer.result() == unified.complete(PROMPT)
    assert launcher.wait(PATIENCE_S) == 0


def test_drain_names_the_nodes_that_there_are_and_a_master_that_is_not(pair, deployment):
    unknown, unreachable = pair.command("drain", "decode"), deployment.command("drain", "decode")
    assert unknown.returncode == unreachable.returncode == 1
    assert all(node["id"] in unknown.stderr for node in pair.nodes())
    assert unreachable.stderr.startswith(f"baton: Cannot reach a master at {deployment.url}")
