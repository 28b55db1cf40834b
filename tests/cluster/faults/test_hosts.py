"""The master, a prefill node and a decode node, each on a host of its own."""

from types import SimpleNamespace

import pytest

from tests.support.deployment import eventually
from tests.support.hosts import SpreadDeployment
from tests.support.models import KV_BYTES_PER_TOKEN, random_prompt
from tests.support.streams import Stream

SHORT, LONG = random_prompt(200), random_prompt(2000)  # prefill takes 200 unhurried steps over the long one


@pytest.fixture(scope="module")
def spread(tiny_model, tmp_path_factory):
    with SpreadDeployment(tiny_model, tmp_path_factory.mktemp("hosts")) as cluster:
        hosts = {role: cluster.network.add_host() for role in ("prefill", "decode")}
        cluster.master("--node-timeout=2", "--handoff-timeout=170")
        # The namespaces share their memory, which hosts do not.
        cluster.node("prefill", "--kv-transport=tcp", "--chunk-tokens=10", host=hosts["prefill"], unhurried=True)
        cluster.node("decode", "--kv-transport=tcp", host=hosts["decode"], unhurried=True)
        yield SimpleNamespace(cluster=cluster, **hosts)


@pytest.fixture
def cluster(spread):
    spread.cluster.wait_for_nodes(2)
    yield spread.cluster
    for host in (spread.prefill, spread.decode):
        host.link_up()
        host.shape(None)
    spread.cluster.wait_for_nodes(2)
    spread.cluster.wait_until_clean()


def test_the_answer_is_that_of_one_node_and_its_kv_crosses_the_link(spread, cluster, unified):
    before, received_before = cluster.metrics(), spread.decode.received_bytes
    assert cluster.complete(SHORT) == unified.complete(SHORT)
    kv_bytes = len(SHORT) * KV_BYTES_PER_TOKEN
    assert cluster.metric("kv_transfer_bytes_total") == before.sum("kv_transfer_bytes_total") + kv_bytes
    assert spread.decode.received_bytes > received_before + kv_bytes


def test_kv_crosses_a_slow_link_while_the_prompt_is_still_being_prefilled(spread, cluster):
    spread.decode.shape(mbit_per_s=100)
    all_prefilled = cluster.metric("tokens_computed_total", role="prefill") + len(LONG)
    goal = spread.decode.received_bytes + len(LONG) * KV_BYTES_PER_TOKEN // 4
    with cluster.connect(LONG):
        eventually(lambda: spread.decode.received_bytes > goal)
        assert cluster.metric("tokens_computed_total", role="prefill") < all_prefilled


@pytest.mark.parametrize(
    ("role", "stage"),
    [
        ("prefill", "handoff"),
        ("decode", "stream"),
        pytest.param("decode", "handoff", marks=pytest.mark.slow),
        pytest.param("prefill", "stream", marks=pytest.mark.slow),
    ],
)
def test_a_link_that_goes_down_fails_no_stream(role, stage, spread, cluster, unified):
    before, host = cluster.metrics(), getattr(spread, role)
    some_kv = spread.decode.received_bytes + 100 * KV_BYTES_PER_TOKEN
    with Stream(cluster, LONG if stage == "handoff" else SHORT) as stream:
        eventually(lambda: spread.decode.received_bytes > some_kv if stage == "handoff" else len(stream) > 5)
        host.link_down()
        assert bool(len(stream)) == (stage == "stream")
        eventually(lambda: not cluster.nodes(role))
        stream.goes_on()
        was_in_use = (role, stage) != ("prefill", "stream")
        assert cluster.metric("failovers_total") == before.sum("failovers_total") + was_in_use

        host.link_up()
        cluster.wait_for_nodes(2)
        stream.goes_on()
        stream.assert_same_as_on(unified)

    transfers = cluster.metric("kv_transfers_total")
    assert cluster.complete(SHORT) == unified.complete(SHORT)
    assert cluster.metric("kv_transfers_total") == transfers + 1
