import re

import pytest

from tests.support.deployment import Deployment, eventually
from tests.support.models import random_prompt
from tests.support.mtp_heads import ModelWithHead
from tests.support.streams import Stream

# Sampled, with a schema, and mostly a copy of what came before.
REPETITIVE = {"structured_outputs": {"regex": "(the same old line [ab], )+"}, "temperature": 1.5, "presence_penalty": 1}


@pytest.mark.slow
def test_a_speculating_stream_survives_its_node_and_says_what_it_gained(deployment, unified):
    master = deployment.master()
    nodes = [deployment.node(role, "--speculative=ngram", unhurried=True) for role in ("prefill", "decode")]
    deployment.wait_for_nodes(2)

    answer = deployment.complete("Say:", stream=True, max_tokens=200, **REPETITIVE)
    assert answer == unified.complete("Say:", max_tokens=200, **REPETITIVE)
    logged = float(eventually(lambda: re.search(r"tokens_per_step=(\S+)", master.log))[1])
    accepted = deployment.metric("tokens_accepted_total")
    assert 0 < accepted < deployment.metric("tokens_drafted_total")
    assert abs(logged - 200 / (200 - accepted)) < 0.01
    assert deployment.metric("request_tokens_per_step_sum") == 200 / (200 - accepted)
    assert deployment.http.get("/cluster/activity").json()["last_minute"]["accepted_tokens"] == accepted

    with Stream(deployment, "Again:", **REPETITIVE) as stream:
        eventually(lambda: deployment.metric("tokens_accepted_total") > accepted)
        nodes[1].kill()
        deployment.wait_for_nodes(1)
        accepted = deployment.metric("tokens_accepted_total")
        eventually(lambda: deployment.metric("tokens_accepted_total") > accepted)
        stream.goes_on()
        stream.assert_same_as_on(unified)
    deployment.wait_until_clean()


@pytest.mark.slow
def test_a_draft_model_follows_a_stream_across_a_handoff_and_a_failover(deployment, tiny_model, unified):
    """The model drafts for itself, in int8. So most drafts are right, unless the draft model has lost its place."""
    deployment.master()
    flag, options = f"--speculative-model={tiny_model}", {"temperature": 1.5}
    nodes = [deployment.node(role, flag, unhurried=True) for role in ("prefill", "decode")]
    deployment.wait_for_nodes(2)

    with Stream(deployment, random_prompt(200), **options) as stream:
        eventually(lambda: deployment.metric("tokens_accepted_total") > 20)
        assert deployment.metric("kv_transfers_total") == 1
        nodes[1].kill()
        deployment.wait_for_nodes(1)
        accepted = deployment.metric("tokens_accepted_total")
        eventually(lambda: deployment.metric("tokens_accepted_total") > accepted + 20)
        stream.assert_same_as_on(unified)
    assert deployment.metric("tokens_accepted_total") > 0.5 * deployment.metric("tokens_drafted_total")
    deployment.wait_until_clean()


@pytest.mark.slow
def test_an_mtp_head_drafts_for_a_recurrent_model_across_a_handoff_a_drain_and_a_failover(family, tmp_path):
    folder = ModelWithHead(family("qwen3.5-text"), tmp_path / "model", predictable=True).folder
    (tmp_path / "plain").mkdir()
    with Deployment(folder, tmp_path) as deployment, Deployment(folder, tmp_path / "plain") as plain:
        deployment.master(), plain.master(), plain.node("unified", "--speculative=none")
        nodes = [deployment.node(role, "--speculative=mtp", unhurried=True) for role in ("prefill", "decode")]
        deployment.wait_for_nodes(2), plain.wait_for_nodes(1)

        def wait_for_drafts():
            accepted = deployment.metric("tokens_accepted_total")
            eventually(lambda: deployment.metric("tokens_accepted_total") > accepted + 20)

        with Stream(deployment, random_prompt(200), temperature=1.5) as stream:
            wait_for_drafts()
            assert deployment.metric("kv_transfers_total") == 1
            successor = deployment.node("decode", "--speculative=mtp", unhurried=True)
            deployment.wait_for_nodes(3)
            nodes[1].terminate()
            deployment.wait_for_nodes(2)
            wait_for_drafts()
            successor.kill()
            deployment.wait_for_nodes(1)
            wait_for_drafts()
            stream.assert_same_as_on(plain)
        assert deployment.metric("tokens_accepted_total") > 0.5 * deployment.metric("tokens_drafted_total")
        deployment.wait_until_clean()
