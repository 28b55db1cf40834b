"""The master, a prefill node and a decode node, each on a host of its own."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from tests.support.deployment import eventually
from tests.support.hosts import SpreadDeployment
from tests.support.models import KV_BYTES_PER_TOKEN, random_prompt
from tests.support.streams import Stream

ETH_P_ALL, SO_RCVBUFFORCE = 3, 33
SHORT, LONG = random_prompt(200), random_prompt(2000)  # prefill takes 200 unhurried steps over the long one


@pytest.fixture(scope="module")
def spread(tiny_model, tmp_path_factory):
    with SpreadDeployment(tiny_model, tmp_path_factory.mktemp("hosts")) as cluster:
        hosts = {role: cluster.network.add_host() for role in ("prefill", "decode")}
        cluster.master("--node-timeout=2", "--handoff-timeout=170", "--no-kv-replication")
        # The namespaces share their memory, which hosts do not.
        flags = "--kv-transport=tcp", "--chunk-tokens=10", f"--kv-cache-dir={cluster.folder / 'kv'}"
        cluster.node("prefill", *flags, host=hosts["prefill"], unhurried=True)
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


@contextmanager
def captured(host):
    """Yields all that the host's interface carries during the block, headers included."""
    packets, done = bytearray(), threading.Event()

    def capture():
        while True:
            try:
                packets.extend(tap.recv(1 << 17))
            except TimeoutError:
                if done.is_set():
                    return

    with (
        host.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(ETH_P_ALL)) as tap,
        ThreadPoolExecutor(1) as thread,
    ):
        tap.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 16 << 20)
        tap.settimeout(0.05)
        capturing = thread.submit(capture)
        try:
            yield packets
        finally:
            done.set()
    capturing.result()


def in_clear(host, cluster):
    """Sends a prompt, and says whether its ids and its KV are in the capture. The prefill node's disk has the KV."""
    for file in (cluster.folder / "kv").glob("kv-*/*"):
        file.unlink()
    with captured(host) as seen:
        cluster.complete(SHORT, max_tokens=2)
    pages = eventually(lambda: [file for file in (cluster.folder / "kv").glob("kv-*/*") if "." not in file.name])
    assert len(seen) > len(SHORT) * KV_BYTES_PER_TOKEN
    ids = ",".join(map(str, SHORT[10:20])).encode()
    return ids in seen, any(page.read_bytes()[16:48] in seen for page in pages)


def test_a_capture_of_the_link_shows_no_token_id_and_no_kv(spread, cluster):
    assert in_clear(spread.prefill, cluster) == (False, False)


@pytest.mark.slow
@pytest.mark.parametrize(("flag", "shown"), [("--insecure", (True, True)), ("--no-kv-encryption", (False, True))])
def test_the_capture_would_show_them_without_the_encryption(flag, shown, tiny_model, tmp_path):
    with SpreadDeployment(tiny_model, tmp_path) as cluster:
        cluster.token, host = None if flag == "--insecure" else cluster.token, cluster.network.add_host()
        cluster.master("--insecure")
        cluster.node("prefill", flag, "--kv-transport=tcp", f"--kv-cache-dir={tmp_path / 'kv'}", host=host)
        cluster.node("decode", flag, "--kv-transport=tcp")
        cluster.wait_for_nodes(2)
        assert in_clear(host, cluster) == shown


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
