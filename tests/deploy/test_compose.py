"""The compose file and the Dockerfile, as far as they can be checked without a container engine."""

import json
import re
import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml

from baton_common.net.endpoint import HttpEndpoint
from tests.deploy.containers import COMPOSE, DEPLOY, Container, composed
from tests.support.programs import program

LAST_STAGE = (DEPLOY / "Dockerfile").read_text().rpartition("\nFROM ")[2]
SHELL = {"BATON_CLUSTER_TOKEN": "token", "BATON_MODEL": "mine", "BATON_API_KEY": "key"}


def instruction(name):
    (text,) = re.findall(rf"^{name} (.*)", LAST_STAGE, re.MULTILINE)
    return text


def mounts(service):
    """The files here, by their paths in the container."""
    volumes = (volume.split(":") for volume in COMPOSE[service]["volumes"])
    return {Path(target): DEPLOY / source for source, target, *_ in volumes if source.startswith(".")}


def test_the_image_serves_on_its_port_and_not_as_root(monkeypatch):
    assert json.loads(instruction("ENTRYPOINT"))[-1] == "baton"
    environment = dict(pair.split("=") for pair in instruction("ENV").split())
    given = Container(json.loads(instruction("CMD")), environment).parse(monkeypatch)
    assert (given["host"], given["port"]) == ("0.0.0.0", int(instruction("EXPOSE")))
    assert int(instruction("USER").partition(":")[0]) > 0


def test_the_builder_is_given_all_that_the_wheel_is_made_of():
    project = tomllib.loads((DEPLOY.parent / "pyproject.toml").read_text())
    needed = {*project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"], project["project"]["readme"]}
    assert needed <= set(re.findall(r"^!(.*)", (DEPLOY.parent / ".dockerignore").read_text(), re.MULTILINE))


@pytest.mark.parametrize("name", [name for name, service in COMPOSE.items() if "build" in service])
def test_every_service_parses_is_probed_where_it_listens_and_has_time_to_stop(name, monkeypatch):
    given, master = (composed(each, **SHELL).parse(monkeypatch) for each in (name, "master"))
    assert (given["model"], given["cluster_token"], master["api_key"]) == ("mine", "token", ["key"])
    probed = given.get("probe_listen", f"127.0.0.1:{master['port']}")
    assert f"'http://{probed}/health'" in COMPOSE[name]["healthcheck"]["test"][-1]
    stop_s = given.get("drain_timeout") or given["shutdown_timeout"]
    assert int(COMPOSE[name]["stop_grace_period"].removesuffix("s")) > stop_s
    if name != "master":
        assert given["advertise"] == name
        assert [HttpEndpoint.parse(url, "").address for url in given["urls"]] == [("master", master["port"])]


def test_prometheus_accepts_what_is_mounted(tmp_path):
    for target, source in mounts("prometheus").items():
        (tmp_path / target.relative_to("/etc/prometheus")).write_text(source.read_text())
    line = [program("promtool"), "check", "config", "prometheus.yml"]
    result = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_grafana_is_pointed_at_prometheus_and_the_dashboards():
    files, provisioning = mounts("grafana"), Path("/etc/grafana/provisioning")
    (source,) = yaml.safe_load(files[provisioning / "datasources/baton.yml"].read_text())["datasources"]
    service, port = HttpEndpoint.parse(source["url"], "").address
    assert COMPOSE[service]["ports"][0].endswith(f":{port}")
    (provider,) = yaml.safe_load(files[provisioning / "dashboards/baton.yml"].read_text())["providers"]
    assert list(files[Path(provider["options"]["path"])].glob("*.json"))
