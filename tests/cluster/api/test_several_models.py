"""Several models behind one address. `unified` and `scripted` serve one each, and give the reference answers."""

import os
import shlex
import signal

import pytest

from tests.support.deployment import assert_error, eventually, run_baton

PROMPT = [5, 6, 7, 8]


def names(deployment):
    return [entry["id"] for entry in deployment.http.get("/v1/models").json()["data"]]


def nodes_of(deployment, name):
    return [node for node in deployment.nodes() if node["model"] == name]


def tokens(deployment, **options):
    return deployment.complete(PROMPT, **options).token_ids


@pytest.mark.slow
def test_one_command_serves_restarts_and_drains_each_model(deployment, unified, scripted, scripted_model):
    entry = f"other={shlex.quote(str(scripted_model))} --threads 1 --max-model-len 64"
    environment = os.environ | {"BATON_PAGE_SIZE": "8"}  # which is for the first model alone
    deployment.serve("--unified=1", "--served-model-name=first", "--add-model", entry, env=environment)
    assert "Baton is serving first, other at" in deployment.processes[0].log
    assert names(deployment) == ["first", "other"]
    assert {node["model"]: node["page_size"] for node in deployment.nodes()} == {"first": 8, "other": 32}
    assert deployment.http.get("/v1/models/other").json()["max_model_len"] == 64
    assert tokens(deployment) == tokens(deployment, model="first") == tokens(unified)
    assert tokens(deployment, model="other") == tokens(scripted) != tokens(unified)
    assert deployment.metric("model_tokens_total", model="other", kind="completion") == 24
    assert "other" in deployment.command("status").stdout

    (lost,) = nodes_of(deployment, "other")
    os.kill(lost["pid"], signal.SIGKILL)
    deployment.wait_for_nodes(2, without=lost["id"])
    assert tokens(deployment, model="other") == tokens(scripted)

    assert deployment.command("drain", "--model=first").returncode == 0
    assert (names(deployment), nodes_of(deployment, "first")) == (["other"], [])
    assert_error(deployment.post(PROMPT, model="first"), 404, "model")
    assert_error(deployment.post(PROMPT), 404, "model")
    assert tokens(deployment, model="other") == tokens(scripted)
    assert deployment.http.get("/health").status_code == 200
    assert "only model" in deployment.command("drain", "--model=other").stderr

    assert deployment.command("scale", "--unified=1").returncode == 0
    assert deployment.command("drain", "--model=other").returncode == 0
    assert names(deployment) == ["first"]
    assert tokens(deployment) == tokens(unified)
    assert "starts again" not in deployment.processes[0].log.partition("no longer serving 'first'")[2]


@pytest.mark.slow
def test_nodes_add_a_model_to_any_master_and_a_drain_lets_its_streams_end(deployment, scripted, scripted_model):
    master = deployment.master()
    deployment.node("unified")
    added = [
        deployment.node(role, "--add-as=other", model=scripted_model, unhurried=True) for role in ("prefill", "decode")
    ]
    deployment.wait_for_nodes(3)
    assert deployment.node("unified", "--add-as=other").wait() == 1
    assert "mismatch in" in deployment.processes[-1].log

    master.kill()
    master.wait()
    deployment.master()
    deployment.wait_for_nodes(3)
    chunks = deployment.chunks(PROMPT, model="other", max_tokens=100)
    received = [next(chunks)]
    draining = deployment.background.submit(deployment.command, "drain", "--model=other")
    eventually(lambda: "other" not in names(deployment))
    assert deployment.post(PROMPT).status_code == 200
    received += chunks
    streamed = [token for chunk in received for choice in chunk["choices"] for token in choice["token_ids"]]
    assert streamed == tokens(scripted, max_tokens=100)
    assert deployment.metric("kv_transfers_total") == 1
    assert draining.result().returncode == 0
    assert [node.wait() for node in added] == [0, 0]


@pytest.mark.parametrize(
    ("entry", "message"),
    [("--threads=1", "takes '[NAME=]MODEL"), ("a='b", "no closing quotation"), ("a=/", "config.json")],
)
def test_a_wrong_entry_is_reported_before_anything_starts(tiny_model, entry, message):
    ended = run_baton("serve", tiny_model, "--port=0", f"--add-model={entry}")
    assert (ended.returncode, "starting a master" in ended.stderr) == (1, False)
    assert message in ended.stderr
