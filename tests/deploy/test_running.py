"""The containers' own command lines as processes, each on a host of its own. Only the names in DNS are replaced."""

import os
import re
import signal
import sys
from contextlib import suppress

import httpx
import pytest

from tests.deploy.containers import COMPOSE, Release, composed
from tests.support.deployment import BATON, Deployment, eventually
from tests.support.hosts import network_or_skip
from tests.support.models import random_prompt
from tests.support.relay import Relay

pytestmark = pytest.mark.slow
PROMPT = random_prompt(600)


@pytest.fixture
def network():
    with network_or_skip() as network:
        yield network


def start(deployment, container, host, dns):
    def resolved(text):
        return re.sub(rf"(?<=[/=])({'|'.join(dns)})(?=:|$)", lambda name: dns[name[1]].address, text)

    environment = os.environ | {name: resolved(value) for name, value in container.environment.items()}
    return deployment.run(*map(resolved, container.arguments), program=(*host.prefix, BATON), env=environment)


def status(host, port, path):
    with Relay(port, host=host) as relay, suppress(httpx.TransportError):
        return httpx.get(relay.url + path, trust_env=False, verify=False).status_code
    return None


def test_the_charts_pods_pass_their_probes_answer_and_end_on_sigterm(network, tiny_model, tmp_path, unified):
    release = Release(
        {"model": str(tiny_model), "apiKey": {"value": "key"}, "master": {"args": ["--local-prefill=never"]}}
    )
    hosts = {role: network.add_host() for role in release.pods}
    dns = {"demo-baton-config-server": hosts["config-server"]}

    def probe(role, name):
        (container,) = release.pods[role]["containers"]
        ports = {port["name"]: port["containerPort"] for port in container["ports"]}
        return status(hosts[role], ports[container[name]["httpGet"]["port"]], container[name]["httpGet"]["path"])

    with (
        Deployment(tiny_model, tmp_path, api_key="key") as cluster,
        Relay(8000, port=cluster.port, host=hosts["master"]),
    ):
        processes = []
        for role in ("master", "prefill", "decode", "config-server"):  # none can be ready before the last has started
            processes.append(start(cluster, release.container(role, hosts[role].address), hosts[role], dns))
            eventually(lambda role=role: probe(role, "startupProbe") == 200)
            assert probe(role, "livenessProbe") == 200
            assert probe(role, "readinessProbe") == (200 if role == "config-server" else 503)
        eventually(lambda: all(probe(role, "readinessProbe") == 200 for role in hosts))

        assert cluster.complete(PROMPT) == unified.complete(PROMPT)
        assert cluster.metric("kv_transfers_total") == 1
        assert status(hosts["master"], 8000, "/cluster") == 401
        for process in processes:
            process.send_signal(signal.SIGTERM)
        assert [process.wait() for process in processes] == [0] * len(processes)


def test_the_compose_files_services_answer_and_pass_their_health_checks(network, deployment, unified):
    hosts = {name: network.add_host() for name, service in COMPOSE.items() if "build" in service}
    for name, host in hosts.items():
        start(deployment, composed(name, BATON_CLUSTER_TOKEN="token", BATON_MODEL=deployment.model), host, hosts)
    with Relay(8000, port=deployment.port, host=hosts["master"]):
        deployment.wait_for_nodes(2)
        assert deployment.complete(PROMPT) == unified.complete(PROMPT)
        assert deployment.metric("kv_transfers_total") == 1
    for name, host in hosts.items():
        _, _, *arguments = COMPOSE[name]["healthcheck"]["test"]
        assert deployment.run(*arguments, program=(*host.prefix, sys.executable), env={}).wait() == 0
