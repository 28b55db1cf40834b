"""More connections than a server has file descriptors for."""

import json
import socket
import ssl
import sys
from contextlib import ExitStack, closing, suppress
from http.client import HTTPResponse

import httpx
import pytest
import trustme

from baton_common.net.cluster_token import ClusterToken
from baton_common.net.discovery import LIST_PATH, MASTER_LIST
from baton_common.net.endpoint import HttpEndpoint
from baton_common.protocol.messages import DRAIN_PATH
from tests.support.deployment import BATON, PATIENCE_S, Deployment, eventually, frozen

LIMIT, MANY = 128, 160


def with_limit(soft, hard):
    code = f"import os, resource, sys; resource.setrlimit(resource.RLIMIT_NOFILE, {soft, hard}); "
    return {"program": (sys.executable, "-c", code + "os.execv(sys.argv[1], sys.argv[1:])", BATON)}


def idle_connections(stack, deployment, greeting=b"", count=MANY):
    """Connections that send the greeting and then nothing."""
    connections = []
    for _ in range(count):
        connections.append(stack.enter_context(socket.create_connection(("127.0.0.1", deployment.port), PATIENCE_S)))
        connections[-1].sendall(greeting)
    return connections


def post(path, content):
    body = json.dumps(content)
    return f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()


def reply_to(connection):
    with closing(HTTPResponse(connection)) as reply:
        reply.begin()
        return reply.status, reply.getheader("Retry-After"), json.loads(reply.read()).get("error", {}).get("code")


def probe(deployment, path="/health", tls=False):
    """Sends the request on a new connection, as a Kubernetes probe does."""
    return httpx.get(deployment.url + path, verify=tls, timeout=PATIENCE_S, trust_env=False).status_code


@pytest.fixture(scope="module")
def low_limit(tiny_model, tmp_path_factory):
    """A master whose hard limit is low, with one node."""
    with Deployment(tiny_model, tmp_path_factory.mktemp("low_limit")) as deployment:
        deployment.master("--node-timeout=600", **with_limit(LIMIT, LIMIT))
        deployment.node("unified")
        deployment.wait_for_nodes(1)
        yield deployment


@pytest.mark.slow
def test_requests_beyond_the_limit_get_503_while_probes_nodes_and_a_drain_get_through(low_limit):
    master, node = low_limit.processes
    with ExitStack() as stack:
        with frozen(node.pid):  # so that no request ends
            asking = [stack.enter_context(low_limit.connect("Hi", max_tokens=1)) for _ in range(MANY)]
            assert reply_to(asking.pop()) == (503, "1", "too_many_connections")
            large = low_limit.post("a" * 4_000_000)  # which is still being sent when it is refused
            assert (large.status_code, large.json()["error"]["type"]) == (503, "server_error")
            assert large.headers["x-request-id"]
            (drain,) = idle_connections(
                stack, low_limit, post(DRAIN_PATH, {"node": low_limit.nodes()[0]["id"]}), count=1
            )
            idle_connections(stack, low_limit, count=40)
            assert [probe(low_limit, path) for path in ("/health", "/liveness", "/metrics")] == [200] * 3
            low_limit.node("unified")
            low_limit.wait_for_nodes(2)
        assert reply_to(drain) == (200, None, None)
        replies = [reply_to(connection) for connection in asking]
    assert set(replies) == {(200, None, None), (503, "1", "too_many_connections")}
    assert LIMIT // 2 < replies.count((200, None, None)) < LIMIT
    assert 1 <= master.log.count(f"the limit of {LIMIT} open files") < 50
    assert low_limit.complete("Hi").token_ids


@pytest.mark.parametrize(
    "greeting",
    [
        b"",
        b"POST /v1/comple",
        b"GET /liveness HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n",
        b"GET /pd_register HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
        b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n",
    ],
    ids=["silent", "half a request", "kept alive", "websocket"],
)
def test_idle_connections_make_way_and_cost_no_node_its_link(greeting, low_limit):
    with ExitStack() as stack:
        oldest, *_ = idle_connections(stack, low_limit, greeting)
        assert probe(low_limit) == 200
        with low_limit.connect("Hi") as connection:
            assert reply_to(connection) == (200, None, None)
        if not greeting.startswith(b"GET"):
            assert reply_to(oldest) == (503, "1", "too_many_connections")
    assert {node.log.count("joined the master") for node in low_limit.processes[1:]} == {1}


def test_a_low_soft_limit_is_raised_and_no_connection_is_closed(deployment):
    server = deployment.run("config-server", f"--port={deployment.port}", **with_limit(LIMIT, 4 * MANY))
    eventually(lambda: "listening" in server.log)
    with ExitStack() as stack:
        connections = idle_connections(stack, deployment)
        assert probe(deployment) == 200
        for connection in connections:
            connection.sendall(b"GET /health HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n")
        assert {reply_to(connection)[0] for connection in connections} == {200}


def test_a_config_server_outlasts_handshakes_and_requests_that_never_end(tmp_path):
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(cert := tmp_path / "cert.pem")
    authority.cert_pem.write_to_path(ca_file := tmp_path / "ca.pem")
    tls = ssl.create_default_context(cafile=ca_file)
    with Deployment("", tmp_path, ca_file) as deployment, ExitStack() as stack:
        flags = f"--port={deployment.port}", f"--tls-cert={cert}", "--cluster-token=sesame"
        server = deployment.run("config-server", *flags, **with_limit(LIMIT, LIMIT))
        eventually(lambda: "listening" in server.log)
        idle_connections(stack, deployment)
        for _ in range(MANY):
            (plain,) = idle_connections(stack, deployment, count=1)
            with suppress(OSError):  # on a slow machine it may be closed as idle
                secured = stack.enter_context(tls.wrap_socket(plain, server_hostname="127.0.0.1"))
                secured.sendall(post(LIST_PATH, {})[:-1])
        assert probe(deployment, tls=tls) == 200
        listing = HttpEndpoint.parse(deployment.url, "", ca_file).call(
            LIST_PATH, {}, ClusterToken("sesame"), PATIENCE_S
        )
        assert MASTER_LIST.decode(listing).masters == ()
