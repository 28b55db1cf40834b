"""A node is killed or frozen at each point of a request. The cluster is 1+1, so the other role must do it all."""

import signal
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest

from tests.support.deployment import Deployment, eventually, frozen
from tests.support.models import KV_BYTES_PER_TOKEN, random_prompt
from tests.support.streams import ENDLESS, Stream
from tests.support.wired import WiredNode

PROMPT = random_prompt(600)
NEARLY_ALL = 590 * KV_BYTES_PER_TOKEN
POOL_TOKENS = 3200


@pytest.fixture(scope="module")
def wired(tiny_model, tmp_path_factory):
    flags = "--kv-transport=tcp", "--max-num-seqs=2", f"--kv-tokens={POOL_TOKENS}"
    with (
        Deployment(tiny_model, tmp_path_factory.mktemp("failover")) as cluster,
        WiredNode(cluster, "prefill", *flags, "--chunk-tokens=20", unhurried=True) as prefill,
        WiredNode(cluster, "decode", *flags, unhurried=True) as decode,
    ):
        cluster.master("--node-timeout=2", "--handoff-timeout=170")
        yield SimpleNamespace(cluster=cluster, prefill=prefill, decode=decode)


@pytest.fixture
def cluster(wired):
    for node in (wired.prefill, wired.decode):
        if node.process.poll() is not None:
            node.start()
    wired.cluster.wait_for_nodes(2)
    wired.cluster.wait_until_clean()
    yield wired.cluster
    wired.cluster.wait_until_clean()


@contextmanager
def at(stage, wired):
    """A stream that stays at that stage, or at least on the same nodes, until the block ends."""
    cluster, stream = wired.cluster, Stream(wired.cluster, PROMPT, presence_penalty=0.5)
    computed = cluster.metric("tokens_computed_total", role="prefill")
    with ExitStack() as holds:
        if stage == "queue":
            holds.enter_context(cluster.connect([1], n=2, max_tokens=ENDLESS))
            eventually(lambda: wired.decode.entry["running"] == 2)
        elif stage != "decode":
            holds.enter_context(wired.decode.kv.holding(NEARLY_ALL))
        stream.open()
        reached = {
            "queue": lambda: cluster.metric("queued_requests") == 1,
            "prefill": lambda: cluster.metric("tokens_computed_total", role="prefill") > computed,
            "transfer": lambda: len(stream) == 1,
            "decode": lambda: len(stream) > 5,
        }
        eventually(reached[stage])
        yield stream


@pytest.mark.parametrize("role", ["prefill", "decode"])
@pytest.mark.parametrize(
    ("fault", "stage"),
    [
        *(pytest.param(signal.SIGSTOP, stage, marks=pytest.mark.slow) for stage in ("queue", "prefill", "transfer")),
        pytest.param(signal.SIGKILL, "queue", marks=pytest.mark.slow),
        (signal.SIGSTOP, "decode"),
        *((signal.SIGKILL, stage) for stage in ("prefill", "transfer", "decode")),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_the_client_gets_the_very_tokens_that_it_would_have_had(fault, role, stage, wired, cluster, unified):
    victim, failovers = getattr(wired, role), cluster.metric("failovers_total")
    with ExitStack() as stack:
        with at(stage, wired) as stream:
            stack.callback(stream.close)
            stack.callback(victim.process.send_signal, signal.SIGCONT)
            victim.process.send_signal(fault)
            eventually(lambda: victim.entry is None)
        stream.goes_on()
        assert cluster.http.get("/health").status_code == 200
        if role == "decode" or stage in ("prefill", "transfer"):
            assert cluster.metric("failovers_total") > failovers

        if fault == signal.SIGSTOP:
            victim.process.send_signal(signal.SIGCONT)
            eventually(lambda: victim.entry)
            stream.goes_on()
        else:
            victim.process.wait()
        stream.assert_same_as_on(unified)


def test_decode_frees_what_a_dead_prefill_node_sent_and_its_other_stream_is_not_touched(wired, cluster, unified):
    with Stream(cluster, [1, 2, 3]) as other:
        other.goes_on()
        before = cluster.metrics()
        with wired.decode.kv.holding(NEARLY_ALL):
            with cluster.connect(PROMPT):
                eventually(wired.decode.kv.is_holding.is_set)
                wired.prefill.process.send_signal(signal.SIGSTOP)  # so it never learns that its client has gone
            eventually(lambda: cluster.metric("requests_ended_total") > before.sum("requests_ended_total"))
            wired.prefill.process.kill()
            wired.prefill.process.wait()
            eventually(lambda: wired.prefill.entry is None and not wired.decode.entry["transfers"])
        other.goes_on()
        for name in ("failovers_total", "local_prefills_total", "preemptions_total"):
            assert cluster.metric(name) == before.sum(name)
        other.assert_same_as_on(unified)
    cluster.wait_until_clean()
    whole_pool = {"prompt": random_prompt(POOL_TOKENS - 2), "max_tokens": 2}
    assert cluster.complete(**whole_pool) == unified.complete(**whole_pool)


@pytest.mark.slow
def test_prefill_lets_go_of_what_was_bound_for_a_lost_node_and_keeps_the_rest(deployment, unified):
    first_prompt, second_prompt, prompt_pages = random_prompt(320), random_prompt(320, seed=1), 11
    with WiredNode(deployment, "decode") as first, WiredNode(deployment, "decode") as second:
        deployment.master("--node-timeout=4", "--selector=round-robin")
        deployment.node("prefill", "--kv-transport=tcp", "--kv-tokens=736")  # two such prompts
        deployment.wait_for_nodes(3)
        (prefill,) = deployment.nodes("prefill")

        def held():
            return deployment.nodes("prefill")[0]["pages"]["held"]

        with first.kv.holding(50_000), second.kv.holding(50_000):
            answers = [deployment.submit(prompt) for prompt in (first_prompt, second_prompt)]
            eventually(lambda: deployment.metric("time_to_first_token_seconds_count") == 2)
            assert held() == 2 * (prompt_pages - 1)
            with frozen(first.process.pid):  # a kill could break the transfer before the master hears of the loss
                # The first node's request is prefilled again, one token longer, for the second node.
                eventually(lambda: second.entry["transfers"] == 2 and held() == 2 * prompt_pages - 1)
                first.process.kill()
        assert [answer.result() for answer in answers] == list(map(unified.complete, (first_prompt, second_prompt)))

        # A node sleeps past its lease, while prefill's pages go to other prompts.
        with ExitStack() as stack:
            stack.enter_context(second.kv.holding(50_000))
            answer = deployment.submit(first_prompt)
            eventually(second.kv.is_holding.is_set)
            first.start()
            deployment.wait_for_nodes(3)
            stack.enter_context(frozen(second.process.pid))
            assert answer.result() == unified.complete(first_prompt)
            for seed in range(2, 5):
                assert deployment.complete(random_prompt(600, seed)) == unified.complete(random_prompt(600, seed))
        deployment.wait_for_nodes(3)
        deployment.wait_until_clean()

        # Prefill is too small for this one, so the decode node prefills it.
        for seed in range(2):
            assert deployment.complete(random_prompt(800, seed)) == unified.complete(random_prompt(800, seed))
        assert deployment.metric("local_prefills_total") == 2
        assert deployment.nodes("prefill")[0]["id"] == prefill["id"]


@pytest.mark.slow
def test_a_request_that_three_nodes_die_on_is_failed_and_the_fourth_serves_on(deployment, unified):
    deployment.master()
    nodes = {
        node.pid: node for node in (deployment.node("unified", "--chunk-tokens=1", unhurried=True) for _ in range(4))
    }
    deployment.wait_for_nodes(4)
    reply = deployment.background.submit(deployment.post, random_prompt(30000))
    for left in (3, 2, 1):
        (busy,) = eventually(lambda: [node for node in deployment.nodes() if node["running"]])
        nodes[busy["pid"]].kill()
        deployment.wait_for_nodes(left)
    assert (reply.result().status_code, reply.result().json()["error"]["code"]) == (500, "nodes_lost")
    assert deployment.complete("Hello") == unified.complete("Hello")
