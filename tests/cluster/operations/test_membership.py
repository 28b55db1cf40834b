import socket

import pytest

from tests.support.deployment import PATIENCE_S, eventually, frozen
from tests.support.models import random_prompt, save_random_model
from tests.support.streams import Stream

PROMPT = random_prompt(40)


@pytest.mark.slow
def test_nodes_may_start_first_and_503_names_the_missing_role(deployment, unified):
    prefill = deployment.node("prefill")
    with socket.create_server(("127.0.0.1", deployment.port)) as other_server:  # the node must survive its reply
        connection, _ = other_server.accept()
        with connection:
            connection.recv(1 << 16)
            connection.sendall(b"HTTP/1.1 301 Moved\r\nLocation: /a\r\nLocation: /b\r\nContent-Length: 0\r\n\r\n")
    eventually(lambda: "waiting for the master" in prefill.log)
    deployment.master()
    deployment.wait_for_nodes(1)
    for reply in (deployment.http.get("/health"), deployment.post(PROMPT), deployment.post(PROMPT, stream=True)):
        assert (reply.status_code, reply.json()["error"]["message"]) == (503, "The cluster has no decode node.")
    assert deployment.http.get("/liveness").status_code == 200

    deployment.node("decode")
    eventually(lambda: deployment.http.get("/health").status_code == 200)
    assert deployment.complete(PROMPT) == unified.complete(PROMPT)

    prefill.kill()
    deployment.wait_for_nodes(1)
    assert deployment.http.get("/health").status_code == 200
    assert deployment.complete(PROMPT) == unified.complete(PROMPT)


@pytest.mark.slow
def test_nodes_free_a_dead_masters_work_and_join_its_successor(deployment, unified):
    master = deployment.master()
    deployment.node("prefill")
    deployment.node("decode")
    deployment.wait_for_nodes(2)
    ids = {node["id"] for node in deployment.nodes()}
    with deployment.connect(PROMPT, max_tokens=30000):
        eventually(lambda: deployment.nodes("decode")[0]["running"])
        master.kill()
        master.wait()

    deployment.master()
    deployment.wait_for_nodes(2)
    assert {(node["id"], node["pages"]["held"]) for node in deployment.nodes()} == {(id_, 0) for id_ in ids}
    assert deployment.complete(PROMPT) == unified.complete(PROMPT)
    assert deployment.metric("tokens_computed_total") == len(PROMPT) + 23


@pytest.mark.slow
def test_without_any_node_a_stream_waits_for_one_but_not_for_ever(deployment, unified):
    deployment.master("--node-timeout=2", "--failover-timeout=5")
    node = deployment.node("unified", unhurried=True)
    deployment.wait_for_nodes(1)
    (node_id,) = (each["id"] for each in deployment.nodes())
    with Stream(deployment, PROMPT) as stream:
        stream.goes_on()
        with frozen(node.pid):
            deployment.wait_for_nodes(0)
            assert node_id not in deployment.http.get("/metrics").text
            assert deployment.post(PROMPT).status_code == deployment.http.get("/health").status_code == 503
        stream.goes_on()
        stream.assert_same_as_on(unified)

    with Stream(deployment, PROMPT) as stream:
        stream.goes_on()
        with frozen(node.pid):
            assert stream.reader.result()["code"] == "no_node_available"
    deployment.wait_for_nodes(1)
    assert [(each["id"], each["running"]) for each in deployment.nodes()] == [(node_id, 0)]


@pytest.mark.slow
def test_a_node_with_another_model_is_refused_and_says_why(deployment, tmp_path):
    deployment.master()
    deployment.node("prefill")
    deployment.wait_for_nodes(1)
    strangers = {
        "weights": deployment.node("decode", model=save_random_model(tmp_path / "weights", seed=1)),
        "config": deployment.node("decode", model=save_random_model(tmp_path / "config", rms_norm_eps=0.1)),
        "precision": deployment.node("decode", "--dtype=float32"),
    }
    for field, stranger in strangers.items():
        assert stranger.wait(PATIENCE_S) == 1
        assert stranger.log.splitlines()[-1].startswith(f"baton: The master refused this node: mismatch in {field}")
    assert len(deployment.nodes()) == 1
