"""A client that goes away frees its work, wherever that is."""

from contextlib import ExitStack

import pytest

from tests.support.deployment import Deployment, eventually, frozen
from tests.support.models import random_prompt

LONG = 30000  # tokens; far more than are computed in the moment that a disconnect takes

pytestmark = pytest.mark.parametrize("stream", [True, False])


@pytest.fixture(scope="module")
def cluster(tiny_model, tmp_path_factory):
    with Deployment(tiny_model, tmp_path_factory.mktemp("disconnects")) as deployment:
        yield deployment.serve("--max-num-seqs=1", "--chunk-tokens=1")


def computed(cluster, role):
    return cluster.metric("tokens_computed_total", role=role)


@pytest.mark.parametrize(("role", "prompt_tokens", "max_tokens"), [("prefill", LONG, 5), ("decode", 5, LONG)])
def test_while_it_is_computed(role, prompt_tokens, max_tokens, stream, cluster):
    before, left = computed(cluster, role), cluster.metric("requests_ended_total", outcome="disconnected")
    with cluster.connect(random_prompt(prompt_tokens), max_tokens=max_tokens, stream=stream):
        eventually(lambda: computed(cluster, role) > before + 10)
    cluster.wait_until_clean()
    assert computed(cluster, role) < before + LONG / 2
    assert cluster.metric("requests_ended_total", outcome="disconnected") == left + 1


def test_while_it_is_queued(stream, cluster):
    before = computed(cluster, "prefill")
    with cluster.connect([1, 2, 3], max_tokens=LONG):
        eventually(lambda: cluster.nodes("decode")[0]["running"])
        with cluster.connect(random_prompt(100), stream=stream):
            eventually(lambda: cluster.metric("queued_requests") == 1)
        eventually(lambda: cluster.metric("queued_requests") == 0)
    cluster.wait_until_clean()
    assert computed(cluster, "prefill") == before + 3


@pytest.mark.slow
def test_while_it_is_preempted(stream, deployment, unified):
    deployment.master()
    deployment.node("prefill"), deployment.node("decode", "--kv-tokens=3200", unhurried=True)
    deployment.wait_for_nodes(2)
    with ExitStack() as connections:
        # Together they outgrow the pool soon, and the older one then runs alone for a long time.
        with frozen(deployment.nodes("prefill")[0]["pid"]):
            connections.enter_context(deployment.connect(random_prompt(10), max_tokens=3100))
            eventually(lambda: deployment.metric("queued_requests") == 1)
            younger = connections.enter_context(deployment.connect(random_prompt(3000), max_tokens=200, stream=stream))
            eventually(lambda: deployment.metric("queued_requests") == 2)
        eventually(lambda: deployment.nodes("decode")[0]["waiting"])
        younger.close()
        eventually(lambda: not deployment.nodes("decode")[0]["waiting"])
        assert (deployment.metric("preemptions_total"), deployment.nodes("decode")[0]["running"]) == (1, 1)
    deployment.wait_until_clean()
    assert deployment.complete("Hello") == unified.complete("Hello")
