"""KV through the real NIXL, on host memory. Its agents listen on every interface, so nodes run in namespaces."""

import pytest

from baton_common.checkpoint import Checkpoint
from baton_common.settings import ModelSettings
from tests.support.deployment import eventually
from tests.support.hosts import SpreadDeployment
from tests.support.models import KV_BYTES_PER_TOKEN, random_prompt
from tests.support.streams import Stream

NIXL = "--kv-transport=nixl"
PROMPT = random_prompt(300)


@pytest.fixture
def cluster(tiny_model, tmp_path):
    with SpreadDeployment(tiny_model, tmp_path) as cluster:
        cluster.master("--node-timeout=3")
        yield cluster


def start(cluster, role, *flags, **options):
    return cluster.node(role, *flags, host=cluster.network.add_host(), **options)


def transfers(cluster):
    return {name: cluster.metric("kv_transfers_total", transport=name) for name in ("nixl", "tcp", "shm")}


def test_the_real_models_answer_is_that_of_one_node(default_model, tmp_path_factory):
    checkpoint, results = Checkpoint(ModelSettings(default_model)), []
    assert checkpoint.weight_files  # which downloads them here, since no host has a route out
    question = "Count the steps. " * 60 + "Why is the sky blue?"
    for flag in ("--unified=1", NIXL):
        with SpreadDeployment(checkpoint.folder, tmp_path_factory.mktemp("real")) as cluster:
            results.append(cluster.serve(flag, "--kv-tokens=1024").choices(question, logprobs=1))
            assert transfers(cluster) == {"nixl": flag == NIXL, "tcp": 0, "shm": 0}
    assert results[0] == results[1]


@pytest.mark.parametrize("layout", [(), ("--pp=2",)], ids=["one rank", "two ranks"])
def test_requests_at_once_cross_between_hosts(layout, cluster, unified):
    start(cluster, "prefill", NIXL, "--chunk-tokens=37", *layout)
    start(cluster, "decode", NIXL)
    cluster.wait_for_nodes(2)
    answers = [cluster.submit(PROMPT, seed=seed) for seed in range(6)]
    assert [each.result() for each in answers] == [unified.complete(PROMPT, seed=seed) for seed in range(6)]
    assert transfers(cluster) == {"nixl": 6, "tcp": 0, "shm": 0}
    assert cluster.metric("kv_transfer_bytes_total") == 6 * len(PROMPT) * KV_BYTES_PER_TOKEN
    cluster.wait_until_clean()


@pytest.mark.parametrize("victim", ["prefill", "decode"])
def test_a_node_that_dies_in_a_transfer_fails_no_stream_and_its_peer_lives_on(victim, cluster, unified):
    flags, prompt = (NIXL, "--chunk-tokens=10"), random_prompt(2000)
    nodes = {role: start(cluster, role, *flags, unhurried=True) for role in ("prefill", "decode")}
    cluster.wait_for_nodes(2)
    with Stream(cluster, prompt) as stream:
        eventually(lambda: cluster.metric("tokens_computed_total") > 200)
        nodes.pop(victim).kill()
        stream.goes_on()
        stream.assert_same_as_on(unified)
    start(cluster, victim, *flags)
    cluster.wait_for_nodes(2)
    assert cluster.complete(PROMPT) == unified.complete(PROMPT)
    assert (transfers(cluster)["nixl"], [node.poll() for node in nodes.values()]) == (1, [None])
    cluster.wait_until_clean()


def test_a_receiver_without_the_flag_computes_the_kv_itself(cluster, unified):
    sender = start(cluster, "prefill", NIXL)
    start(cluster, "decode")
    cluster.wait_for_nodes(2)
    assert cluster.complete(PROMPT) == unified.complete(PROMPT)
    assert transfers(cluster) == {"nixl": 0, "tcp": 0, "shm": 0}
    assert "--kv-transport is nixl, but the receiver can take only tcp" in sender.log
