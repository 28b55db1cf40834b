"""The Helm chart, as Helm renders it."""

from functools import cache

import kubernetes_validate
import pytest

from baton_common.net.endpoint import HttpEndpoint
from baton_common.net.listeners import parse_address
from deploy.grafana import dashboards
from tests.deploy.containers import Release, helm

NODES = {"prefill", "decode", "unified"}
VALUES = {
    "defaults": {},
    "everything": {
        "model": "/models/mine",
        "args": ["--log-format=json", "--max-model-len", "4096"],
        "env": [{"name": "BATON_REVISION", "value": "main"}],
        "imagePullSecrets": [{"name": "pull"}],
        "ipv6": True,
        "clusterToken": {"value": "token"},
        "apiKey": {"value": "key"},
        "home": {"emptyDir": None, "persistentVolumeClaim": {"claimName": "home"}},
        "master": {
            "replicas": 2,
            "shutdownTimeoutSeconds": 120,
            "serviceType": "LoadBalancer",
            "args": ["--ttft-slo=5"],
        },
        "nodes": {
            "image": "baton:cuda",
            "args": ["--quantization=int8"],
            "drainTimeoutSeconds": 300,
            "nodeSelector": {"pool": "gpu"},
            "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
            "affinity": {"podAffinity": {}},
            "runtimeClassName": "nvidia",
            "podAnnotations": {"team": "models"},
            "volumes": [{"name": "models", "persistentVolumeClaim": {"claimName": "models"}}],
            "volumeMounts": [{"name": "models", "mountPath": "/models"}],
            "strategy": {"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}},
        },
        "prefill": {"maxReplicas": 4, "args": ["--tp=2", "--devices=cuda:0,cuda:1"]},
        "decode": {"replicas": 2, "maxReplicas": 8, "args": ["--pp=2"], "drainTimeoutSeconds": 600},
        "unified": {"replicas": 1, "env": [{"name": "BATON_KV_TOKENS", "value": "8192"}]},
        "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
        "dashboards": {"enabled": True},
    },
    "own secrets": {
        "clusterToken": {"existingSecret": "ours"},
        "apiKey": {"existingSecret": "theirs"},
        "prefill": {"replicas": 0},
        "decode": {"replicas": 0},
        "unified": {"replicas": 1},
        "networkPolicy": {"clients": []},
    },
}
each_case = pytest.mark.parametrize("case", VALUES)


@cache
def release(case):
    return Release(VALUES[case])


def pod_ip(case):
    return "fd00::7" if VALUES[case].get("ipv6") else "10.1.2.3"


@pytest.fixture
def flags(monkeypatch):
    return lambda case, role: release(case).container(role, pod_ip(case)).parse(monkeypatch)


@each_case
def test_helm_lint_passes(case):
    result = helm("lint", "--strict", values=VALUES[case])
    assert result.returncode == 0, result.stdout + result.stderr


@each_case
@pytest.mark.parametrize("version", ["1.25", "1.37"])
def test_the_manifests_fit_the_strict_schemas(case, version):
    for manifest in release(case).manifests:
        if manifest["kind"] != "ServiceMonitor":  # whose schema is the Prometheus operator's
            kubernetes_validate.validate(manifest, version, strict=True)


def test_the_longest_name_of_a_release_gives_distinct_dns_labels():
    names = [each["metadata"]["name"] for each in Release({}, name="a" * 53).all("Deployment")]
    assert len(set(names)) == 4
    assert max(map(len, names)) <= 63


@each_case
def test_every_container_parses_and_listens_where_it_is_sought(case, flags):
    (discovery,) = (each for each in release(case).all("Service") if "config" in each["metadata"]["name"])
    assert release(case).selected(discovery["spec"]["selector"]) == {"config-server"}
    for role, pod in release(case).pods.items():
        given, port = flags(case, role), pod["containers"][0]["ports"][0]["containerPort"]
        assert given["cluster_token"]
        assert pod["enableServiceLinks"] is False
        if role in NODES:
            assert parse_address(given["probe_listen"], "") == (pod_ip(case), port)
            assert parse_address(given["advertise"], "").host == pod_ip(case)
            assert parse_address(given["advertise"], "").port > port  # further ranks count up from it
        else:
            assert (given["host"], given["port"]) == ("::" if ":" in pod_ip(case) else "0.0.0.0", port)
        if role == "master":
            assert HttpEndpoint.parse(given["announce_url"], "").address == (pod_ip(case), port)
        if role != "config-server":
            address = discovery["metadata"]["name"], discovery["spec"]["ports"][0]["port"]
            assert HttpEndpoint.parse(*given["config_server"], "").address == address


@each_case
def test_a_pod_is_not_killed_before_its_drain_is_over(case, flags):
    for role, pod in release(case).pods.items():
        given, hook = flags(case, role), pod["containers"][0].get("lifecycle")
        linger_s = int(hook["preStop"]["exec"]["command"][-1]) if hook else 0
        stop_s = given.get("drain_timeout", 0) + given.get("shutdown_timeout", 0)
        assert pod["terminationGracePeriodSeconds"] > linger_s + stop_s


def test_a_flag_that_the_chart_depends_on_cannot_be_overridden():
    result = helm("template", values={"decode": {"args": ["--drain-timeout", "600"]}})
    assert result.returncode != 0
    assert "decode's args cannot have --drain-timeout" in result.stderr


def test_a_role_adds_to_what_all_nodes_have(flags):
    names = "max_model_len", "revision", "quantization", "tp", "pp", "kv_tokens", "drain_timeout"
    assert {role: [flags("everything", role)[name] for name in names] for role in NODES} == {
        "prefill": [4096, "main", "int8", 2, 1, None, 300],
        "decode": [4096, "main", "int8", 1, 2, None, 600],
        "unified": [4096, "main", "int8", 1, 1, 8192, 300],
    }
    assert release("everything").pods["decode"]["volumes"][0].keys() == {"name", "persistentVolumeClaim"}
    assert release("own secrets").pods.keys() == {"config-server", "master", "unified"}


def test_secrets_are_made_given_or_named(flags):
    made, given, named = ([flags(case, "master")[name] for name in ("cluster_token", "api_key")] for case in VALUES)
    assert (len(made[0]), made[1]) == (48, None)
    assert given == ["token", ["key"]]
    assert named == ["ours/cluster-token", ["theirs/api-key"]]
    assert not release("own secrets").all("Secret")


@each_case
def test_outsiders_reach_only_the_masters_and_only_if_they_are_named(case):
    inside, *others = (policy["spec"] for policy in release(case).all("NetworkPolicy"))
    assert release(case).selected(inside["podSelector"]["matchLabels"]) == release(case).pods.keys()
    assert inside["ingress"] == [{"from": [{"podSelector": inside["podSelector"]}]}]
    opened = [release(case).selected(policy["podSelector"]["matchLabels"]) for policy in others]
    assert opened == ([] if case == "own secrets" else [{"master"}])


def test_autoscalers_own_their_roles_counts_and_follow_what_is_scraped():
    everything = release("everything")
    ((monitor,), scalers) = everything.all("ServiceMonitor"), everything.all("HorizontalPodAutoscaler")
    wanted = monitor["spec"]["selector"]["matchLabels"].items()
    (service,) = (each for each in everything.all("Service") if wanted <= each["metadata"]["labels"].items())
    assert everything.selected(service["spec"]["selector"]) == {"master"}
    assert monitor["spec"]["endpoints"][0]["port"] == service["spec"]["ports"][0]["name"]

    for role, least, scaler in zip(("prefill", "decode"), (1, 2), scalers, strict=True):
        assert scaler["spec"]["scaleTargetRef"]["name"] == everything.deployments[role]["metadata"]["name"]
        assert scaler["spec"]["minReplicas"] == least
        assert "replicas" not in everything.deployments[role]["spec"]  # or each upgrade would reset it
        labels = scaler["spec"]["metrics"][0]["external"]["metric"]["selector"]["matchLabels"]
        assert labels == {"service": service["metadata"]["name"], "role": role}


def test_the_dashboards_arrive_unchanged():
    (config_map,) = release("everything").all("ConfigMap")
    assert config_map["data"] == {f"baton-{file.name}": file.read_text() for file in dashboards.FOLDER.glob("*.json")}
