import os
import stat
import subprocess
from contextlib import suppress

import openai
import psutil
import pytest
import trustme
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from baton.launcher.token_file import published_token, publishing_token, token_path
from baton_common.net import sockets
from baton_common.net.cluster_token import AuthResponder, ClusterToken
from baton_common.protocol import messages
from baton_common.protocol.messages import Address
from kv_transfer import protocol
from tests.support.deployment import PATIENCE_S, Deployment, assert_error, eventually
from tests.support.wired import WiredNode

KEY, SECOND_KEY, TOKEN = "the-api-key", "a key, with spaces", "the-cluster-token"
WRONG_TOKENS = [ClusterToken("wrong"), ClusterToken()]


@pytest.fixture(scope="module")
def guarded(tiny_model, tmp_path_factory):
    """Its certificate is for a public name, as most are, and also for the address that the test dials."""
    folder, authority = tmp_path_factory.mktemp("guarded"), trustme.CA()
    certificate = authority.issue_cert("baton.example", "127.0.0.1")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    certificate.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    certificate.private_key_pem.write_to_path(folder / "key.pem")
    with Deployment(tiny_model, folder, ca_file=folder / "ca.pem", api_key=KEY) as deployment:
        flags = f"--tls-cert={folder}/cert.pem", f"--tls-key={folder}/key.pem", f"--api-key={KEY}"
        flags += f"--api-key={SECOND_KEY}", "--served-model-name=one", "--served-model-name=two, or 2"
        yield deployment.serve(*flags, "--log-level=debug", "--allowed-origins=https://a.example")


def token_of(cluster):
    return published_token(Address("127.0.0.1", cluster.port))


def dial(cluster, **options):
    return connect(f"ws://127.0.0.1:{cluster.port}{messages.REGISTER_PATH}", proxy=None, **options)


def test_every_port_is_on_loopback_unless_the_operator_says_otherwise(pair):
    launcher = psutil.Process(pair.processes[0].pid)
    connections = [each for child in launcher.children() for each in child.net_connections()]
    assert [each.laddr.ip for each in connections if each.status == psutil.CONN_LISTEN] == ["127.0.0.1"] * 3


def test_serve_makes_a_token_and_no_log_or_child_argument_holds_a_secret(guarded, unified):
    assert guarded.complete("Hello") == unified.complete("Hello")
    assert guarded.metric("kv_transfer_bytes_total") > 0
    launcher, token = guarded.processes[0], token_of(guarded)
    assert stat.S_IMODE(token_path(Address("127.0.0.1", guarded.port)).stat().st_mode) == 0o600
    visible = launcher.log + str([child.cmdline() for child in psutil.Process(launcher.pid).children()])
    assert len(token) == 64
    assert [secret for secret in (token, KEY) if secret in visible] == []


@pytest.mark.parametrize(("key", "name"), [(KEY, "two, or 2"), (SECOND_KEY, "one")])
def test_each_of_several_keys_and_names_works(key, name, guarded):
    body = {"model": name, "prompt": "Hi", "max_tokens": 1}
    reply = guarded.http.post("/v1/completions", json=body, headers={"Authorization": f"Bearer {key}"})
    assert reply.json()["model"] == name
    assert [model["id"] for model in guarded.http.get("/v1/models").json()["data"]] == ["one", "two, or 2"]
    assert guarded.http.get("/v1/models", headers={"Authorization": "Bearer spaces"}).status_code == 401


def test_a_token_that_a_dead_launcher_left_is_not_used(cache_dir):
    master = Address("localhost", 1)
    with publishing_token(master, "alive"):
        assert published_token(Address("127.0.0.1", 1)) == "alive"
    assert not token_path(master).exists()
    token_path(master).write_text("stale")
    assert published_token(master) is None


def test_the_printed_curl_line_works_with_tls_and_a_key(guarded):
    (curl,) = (line for line in guarded.processes[0].log.splitlines() if line.strip().startswith("curl"))
    assert b'"assistant"' in subprocess.check_output(curl, shell=True, env=os.environ | {"BATON_API_KEY": KEY})


@pytest.mark.parametrize("authorization", ["", "Bearer", f"Bearer {KEY}x", f"Basic {KEY}", KEY, b"Bearer \xff"])
def test_the_api_key_guards_everything_but_health_and_metrics(authorization, guarded):
    paths = [
        *guarded.http.get("/openapi.json").json()["paths"],
        "/openapi.json",
        "/no/such/route",
        "/page/../cluster",
        "/health/../cluster",
    ]
    assert {"/cluster", "/v1/models", "/tokenize", "/generate"} < set(paths)
    for path in paths:
        for method in ("GET", "POST"):
            reply = guarded.http.request(method, path, headers={"Authorization": authorization}, json={"prompt": "Hi"})
            if path in ("/health", "/readiness", "/liveness", "/metrics"):
                assert reply.status_code == 200 or (method, reply.status_code) == ("POST", 405)
            elif path.startswith("/v1/messages"):
                assert (reply.status_code, reply.json()["error"]["type"]) == (401, "authentication_error")
            else:
                assert_error(reply, 401, None)


def test_the_official_client_and_a_browsers_preflight_work_with_a_key(guarded):
    def models(key):
        return openai.OpenAI(base_url=f"{guarded.url}/v1", api_key=key, http_client=guarded.http).models.list()

    assert [model.id for model in models(KEY).data] == ["one", "two, or 2"]
    with pytest.raises(openai.AuthenticationError):
        models("wrong")
    headers = {"Origin": "https://a.example", "Access-Control-Request-Method": "POST", "Authorization": ""}
    assert guarded.http.options("/v1/completions", headers=headers).status_code == 200


@pytest.mark.parametrize("stream", [True, False])
def test_with_a_key_a_client_that_leaves_still_frees_its_work(stream, guarded):
    before = guarded.metric("tokens_computed_total")
    with guarded.connect("Hi", max_tokens=30000, stream=stream):
        eventually(lambda: guarded.nodes("decode")[0]["running"])
    guarded.wait_until_clean()
    assert guarded.metric("tokens_computed_total") - before < 15000


def test_a_node_joins_over_tls_only_if_it_trusts_the_certificate_and_knows_the_token(guarded):
    trust = f"--tls-ca={guarded.folder}/ca.pem"
    wary, stranger = guarded.node("unified"), guarded.node("unified", trust, "--cluster-token=wrong")
    assert stranger.wait(PATIENCE_S) == 1
    assert "The master refused this node: the cluster token differs" in stranger.log
    eventually(lambda: "certificate verify failed" in wary.log)
    wary.kill()

    local = guarded.node("unified", trust)  # it finds the token that `serve` left
    guarded.wait_for_nodes(3)
    assert guarded.command("drain", guarded.nodes("unified")[0]["id"], trust).returncode == 0
    assert local.wait(PATIENCE_S) == 0


def test_only_the_token_drains_a_node(pair, tmp_path):
    node_id = pair.nodes()[0]["id"]
    for result in (
        pair.command("drain", node_id, "--cluster-token=wrong"),
        pair.command("drain", node_id, XDG_STATE_HOME=str(tmp_path)),
    ):
        assert (result.returncode, "the cluster token differs" in result.stderr) == (1, True)
    for headers in ({}, {"Authorization": f"Bearer {token_of(pair)}"}, {"Authorization": f"Baton {token_of(pair)}"}):
        assert_error(pair.http.post("/cluster/drain", json={"node": node_id}, headers=headers), 401, None)
    assert_error(pair.http.post("/cluster/drain", content=b" " * 5000), 413, None)
    assert not any(node["draining"] for node in pair.nodes())


@pytest.mark.parametrize("token", WRONG_TOKENS, ids=["wrong", "none"])
def test_the_nodes_route_and_every_kv_port_refuse_another_token(token, pair, neighbour):
    with dial(pair) as link:
        link.send(AuthResponder(token, messages.REGISTER_PATH.encode(), link.recv()).answer)
        with pytest.raises(ConnectionClosed, match="cluster token differs"):
            link.recv()
    for node in pair.nodes():
        address = Address("127.0.0.1", int(node["kv_address"].rpartition(":")[2]))
        for kind in (protocol.CONTROL, protocol.DATA):
            sockets.dial(address, kind, ClusterToken(token_of(pair)), PATIENCE_S).close()
            with pytest.raises((EOFError, ConnectionResetError)):
                sockets.dial(address, kind, token, PATIENCE_S)


@pytest.mark.parametrize(
    ("frame", "reason"), [("hello", "bytes"), (b"\0", "not a Baton"), (b'{"protocol":99,"message":{}}', "protocol")]
)
def test_a_malformed_frame_costs_only_its_own_connection(frame, reason, pair, neighbour):
    with dial(pair) as link:
        link.send(AuthResponder(ClusterToken(token_of(pair)), messages.REGISTER_PATH.encode(), link.recv()).answer)
        link.send(frame)
        with pytest.raises(ConnectionClosed, match=reason):
            list(link)


def test_a_stranger_cannot_make_the_master_buffer_a_large_frame(pair):
    with dial(pair) as link:
        link.recv()
        with suppress(OSError):
            link.socket.sendall(b"\x82\xff" + (50 << 20).to_bytes(8) + bytes(4 + 100_000))  # the start of 50 MiB
        with pytest.raises(ConnectionClosed):
            link.recv(timeout=PATIENCE_S)
        assert link.close_code == 1006  # cut off, and not just timed out
    assert len(pair.nodes()) == 2


def test_a_web_page_can_neither_register_nor_drain(pair):
    with pytest.raises(InvalidStatus, match="403"):
        dial(pair, origin="http://example.com").close()
    assert_error(pair.http.post("/cluster/drain", json={}, headers={"Origin": "http://example.com"}), 403, None)


def test_the_token_never_crosses_the_wire(deployment, unified, monkeypatch):
    monkeypatch.setenv("BATON_CLUSTER_TOKEN", TOKEN + "\n")
    with WiredNode(deployment, "prefill") as prefill, WiredNode(deployment, "decode") as decode:
        relays = prefill.link, decode.link, decode.kv
        for relay in relays:
            relay.overheard = bytearray()
        deployment.master(f"--cluster-token={TOKEN}")
        deployment.wait_for_nodes(2)
        assert deployment.complete("Hello") == unified.complete("Hello")
        assert deployment.command("drain", decode.entry["id"], f"--url={decode.link.url}").returncode == 0
    assert b"Authorization: Baton" in decode.link.overheard
    for overheard in (relay.overheard for relay in relays):
        assert overheard
        assert [form for form in (TOKEN.encode(), TOKEN.encode().hex().encode()) if form in overheard] == []
