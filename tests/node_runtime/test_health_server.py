import signal
import socket
import sys
from contextlib import suppress

import httpx
import psutil
import pytest

from baton_common.errors import SetupError
from baton_common.settings import SecuritySettings
from node_runtime.health_server import HealthServer
from tests.support.deployment import eventually, free_port, frozen
from tests.support.streams import Stream


def status(port, path):
    with suppress(httpx.TransportError):
        return httpx.get(f"http://127.0.0.1:{port}{path}", trust_env=False, verify=False).status_code
    return None


def test_a_node_lives_from_its_start_and_is_healthy_only_while_it_takes_a_masters_work(deployment):
    port = free_port()
    node = deployment.node("unified", f"--probe-listen=127.0.0.1:{port}", "--drain-timeout=170", unhurried=True)
    eventually(lambda: status(port, "/liveness") == 200)
    assert status(port, "/health") == 503
    eventually(lambda: "waiting for the master" in node.log)
    assert status(port, "/health") == 503

    deployment.master()
    deployment.wait_for_nodes(1)
    eventually(lambda: status(port, "/health") == 200)

    with Stream(deployment, "Hello") as stream:  # which has nowhere to move, and so holds the drain open
        stream.goes_on()
        node.send_signal(signal.SIGTERM)
        eventually(lambda: status(port, "/health") == 503)
        assert status(port, "/liveness") == 200
        stream.goes_on()
    assert node.wait() == 0


@pytest.mark.slow
def test_a_node_with_a_frozen_stage_is_unhealthy_and_in_the_end_exits(deployment):
    impatient = "import model_engine.parallel.communicator as c; c.LONGEST_STEP_S = 20; import baton.__main__"
    deployment.master("--node-timeout=2")
    flags = "--pp=2", f"--master={deployment.url}", f"--probe-listen=127.0.0.1:{(port := free_port())}"
    node = deployment.run("unified", deployment.model, *flags, program=(sys.executable, "-c", impatient))
    eventually(lambda: status(port, "/health") == 200)
    (first_stage,) = psutil.Process(node.pid).children()
    with frozen(first_stage.pid), deployment.connect("Hello"):
        eventually(lambda: status(port, "/health") == 503)
        assert (node.wait(), "has been silent for 20 s" in node.log) == (1, True)


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")  # which would end a node
@pytest.mark.parametrize(
    "request_bytes", [b"", b"\xff\x00\r\n\r\n", b"GET / HTTP/9.x\r\n\r\n", b"PUT /health HTTP/1.1\r\n\r\n"]
)
def test_a_bad_request_gets_no_yes_and_harms_nothing(request_bytes):
    port = free_port()
    HealthServer(f"127.0.0.1:{port}", SecuritySettings()).is_ready = lambda: True
    with socket.create_connection(("127.0.0.1", port)) as connection, connection.makefile("rb") as reply:
        connection.sendall(request_bytes)
        connection.shutdown(socket.SHUT_WR)
        assert b" 200 " not in reply.read()
    assert [status(port, path) for path in ("/health", "/liveness", "/metrics")] == [200, 200, 404]


@pytest.mark.parametrize(
    ("address", "complaint"), [("127.0.0.1", "--probe-listen takes HOST:PORT"), ("0.0.0.0:8081", "--cluster-token")]
)
def test_an_address_that_nobody_or_anybody_could_reach_is_refused(address, complaint):
    with pytest.raises(SetupError, match=complaint):
        HealthServer(address, SecuritySettings())
