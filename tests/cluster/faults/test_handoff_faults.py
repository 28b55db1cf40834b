"""Every link of a 1+1 cluster goes through a relay, which delays, cuts or alters it."""

from types import SimpleNamespace

import pytest

from tests.support.deployment import Answer, Deployment, eventually
from tests.support.models import KV_BYTES_PER_TOKEN, random_prompt
from tests.support.streams import Stream
from tests.support.wired import WiredNode

PROMPT = random_prompt(300)
HALFWAY = 150 * KV_BYTES_PER_TOKEN


@pytest.fixture(scope="module", params=["decode-first", "prefill-first"])
def relayed(request, tiny_model, tmp_path_factory):
    with (
        Deployment(tiny_model, tmp_path_factory.mktemp("relayed")) as cluster,
        WiredNode(cluster, "prefill", "--kv-transport=tcp") as prefill,
        WiredNode(cluster, "decode", "--kv-tokens=352") as decode,  # room for one request
    ):
        cluster.master(f"--handoff={request.param}", "--handoff-timeout=5", "--node-timeout=60")
        cluster.wait_for_nodes(2)
        yield SimpleNamespace(cluster=cluster, from_prefill=prefill.link, from_decode=decode.link, kv=decode.kv)


@pytest.fixture
def cluster(relayed):
    yield relayed.cluster
    relayed.kv.flip_at = relayed.kv.cut_at = None
    relayed.cluster.wait_until_clean()
    eventually(lambda: relayed.cluster.nodes("decode")[0]["kv_reachable"])


@pytest.mark.slow
def test_the_kv_may_be_ready_before_the_first_token_is_in(relayed, cluster, unified):
    before = cluster.metric("kv_transfers_total")
    with relayed.from_prefill.holding():
        answer = cluster.submit(PROMPT)
        eventually(lambda: cluster.metric("kv_transfers_total") == before + 1)
        assert not answer.done()
    assert answer.result() == unified.complete(PROMPT)


def test_the_first_token_goes_out_before_the_kv_is_ready(relayed, cluster, unified):
    before = cluster.metric("kv_transfers_total")
    with relayed.from_decode.holding():
        chunks = cluster.chunks(PROMPT)
        first = next(chunks)
        assert cluster.metric("kv_transfers_total") == before
    assert Answer.of_chunks([first, *chunks]) == unified.complete(PROMPT)
    assert cluster.metric("kv_transfers_total") == before + 1


@pytest.mark.parametrize("fault", ["flip_at", "cut_at"])
def test_altered_or_missing_kv_is_never_used(fault, relayed, cluster, unified):
    before = cluster.metrics()
    setattr(relayed.kv, fault, HALFWAY)
    assert cluster.complete(PROMPT) == unified.complete(PROMPT)
    for name, rise in (("kv_transfer_failures_total", 1), ("local_prefills_total", 1), ("kv_transfer_bytes_total", 0)):
        assert cluster.metric(name) == before.sum(name) + rise


def test_a_stalled_transfer_is_given_up_and_the_answer_goes_on(relayed, cluster, unified):
    before = cluster.metric("kv_transfer_failures_total")
    with relayed.kv.holding(HALFWAY):
        assert cluster.complete(PROMPT) == unified.complete(PROMPT)
        cluster.wait_until_clean()
    assert cluster.metric("kv_transfer_failures_total") == before + 1


def test_a_client_that_leaves_in_mid_transfer_frees_both_nodes_for_the_next(relayed, cluster, unified):
    other, before = random_prompt(300, seed=1), cluster.metric("kv_transfer_bytes_total")
    with relayed.kv.holding(HALFWAY):
        with cluster.connect(PROMPT):
            eventually(relayed.kv.is_holding.is_set)
            eventually(lambda: all(node["pages"]["held"] for node in cluster.nodes()))
        cluster.wait_until_clean()
        relayed.kv.is_holding.clear()
        answer = cluster.submit(other)  # into the same pages, with the first one's bytes still to come
        eventually(relayed.kv.is_holding.is_set)
    assert answer.result() == unified.complete(other)
    assert cluster.metric("kv_transfer_bytes_total") == before + len(other) * KV_BYTES_PER_TOKEN


def test_the_mode_decides_whether_decode_is_asked_before_or_after_the_prefill(relayed, cluster, request):
    computed = cluster.metric("tokens_computed_total", role="prefill")
    with relayed.kv.holding(), cluster.connect(PROMPT):
        eventually(relayed.kv.is_holding.is_set)
        eventually(lambda: cluster.nodes("prefill")[0]["transfers"])
        prefilled = len(PROMPT) if "prefill-first" in request.node.name else 0
        eventually(lambda: cluster.metric("tokens_computed_total", role="prefill") == computed + prefilled)
        assert cluster.nodes("decode")[0]["pages"]["held"] == 0


@pytest.mark.slow
def test_a_node_whose_kv_port_is_silent_is_avoided_until_it_answers(deployment, unified):
    master = deployment.master("--handoff-timeout=60", "--node-timeout=60", "--selector=round-robin")
    deployment.node("prefill")
    deployment.node("decode", unhurried=True)
    with WiredNode(deployment, "decode", unhurried=True) as silent:
        deployment.wait_for_nodes(3)
        (prefill,), expected = deployment.nodes("prefill"), unified.complete(PROMPT)
        with silent.kv.holding():  # it accepts connections, and then says nothing
            answers = [deployment.submit(PROMPT) for _ in range(6)]
            assert [answer.result() for answer in answers] == [expected] * 6
            assert deployment.metric("kv_transfer_failures_total") == 0, "a transfer was left to time out"
            assert (silent.entry["kv_reachable"], silent.entry["kv_unreachable_from"]) == (False, [prefill["id"]])
            assert deployment.metric("node_kv_unreachable_from", node=silent.entry["id"]) == 1
            assert f"{prefill['id']} cannot send KV to {silent.entry['id']}" in master.log
            assert silent.entry["tokens_computed"] == 0

            with Stream(deployment, PROMPT) as stream:
                stream.goes_on()
                (healthy,) = (node for node in deployment.nodes("decode") if node["kv_reachable"])
                assert deployment.command("drain", healthy["id"]).returncode == 0
                stream.goes_on()
                stream.assert_same_as_on(unified)
            assert deployment.metric("failovers_total") == deployment.metric("kv_transfer_failures_total") == 0

        eventually(lambda: not silent.entry["kv_unreachable_from"])
        transfers = deployment.metric("kv_transfers_total")
        assert deployment.complete(PROMPT) == expected
        assert (silent.entry["kv_reachable"], deployment.metric("kv_transfers_total")) == (True, transfers + 1)
