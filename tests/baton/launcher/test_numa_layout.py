"""Placement on a made-up sysfs tree, and real nodes whose affinity and memory policy are read back from /proc."""

import os
import re
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest

from baton import unused_flags
from baton.launcher.placement import numa_layout
from baton.launcher.placement.cluster_layout import PAIR, ReplicaPlacer
from baton.launcher.settings import RaySettings, RoleParallelSettings
from baton_common.checkpoint import Checkpoint
from baton_common.errors import SetupError
from baton_common.settings import Dtype, ModelSettings, NodeSettings, Quantization
from baton_common.system import numa
from tests.support.deployment import eventually

TWO_EACH = {"prefill": 2, "decode": 2}
ABSENT = 1000  # a domain that no real host has, so the kernel refuses its memory


def write(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(f"{text}\n")


def write_domain(root, number, cpus, free_kb=1 << 30):
    """Half of the free memory is page cache."""
    folder = root / f"sys/devices/system/node/node{number}"
    sizes = {"MemTotal": 1 << 40, "MemFree": free_kb // 2, "Active(file)": 0, "Inactive(file)": free_kb // 2}
    write(folder / "cpulist", cpus)
    write(folder / "meminfo", "\n".join(f"Node {number} {name}:   {size} kB" for name, size in sizes.items()))


@pytest.fixture
def sockets(tmp_path, monkeypatch):
    """Two sockets of four cores with two threads each, and a domain that has only memory."""
    for number, cpus in enumerate(["0-3,8-11", "4-7,12-15", ""]):
        write_domain(tmp_path, number, cpus)
    for cpu in range(16):
        write(tmp_path / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list", f"{cpu % 8},{cpu % 8 + 8}")
    monkeypatch.setattr(numa, "ROOT", tmp_path)
    monkeypatch.setattr(numa, "policy_domains", list)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    monkeypatch.setattr(numa_layout, "usable_cores", lambda: 8)
    return tmp_path


@pytest.fixture
def placed(sockets, tiny_model):
    """The --numa of each node that `baton serve` would start."""

    def place(counts, **flags):
        node, per_role = NodeSettings(**{"device": "cpu", **flags}), RoleParallelSettings()
        node = numa_layout.fit_to_domains(Checkpoint(ModelSettings(str(tiny_model))), node, per_role, counts)
        return [replica.settings.numa for replica in ReplicaPlacer(node, per_role).add_replicas([], counts)]

    return place


def test_domains_hold_only_the_cpus_and_memory_that_the_process_may_use(sockets, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 8, 7})
    write(sockets / "proc/self/status", "Mems_allowed_list:\t0,2")
    assert numa.usable_domains() == [numa.NumaDomain(0, {0, 1, 8}, 2, 1 << 40), numa.NumaDomain(1, {7}, 1, 0)]


@pytest.mark.parametrize(
    ("counts", "flags", "expected"),
    [
        (TWO_EACH, {}, ["0", "1", "1", "0"]),
        ({"unified": 2}, {"threads": 4}, ["0", "1"]),
        (PAIR, {"tp": 2}, ["0,1", "1,0"]),
        (PAIR, {}, ["auto"] * 2),
        (PAIR, {"numa": "0,1"}, ["0", "1"]),
        (PAIR, {"numa": "1"}, ["1", "1"]),
        ({"unified": 3}, {}, ["auto"] * 3),
        ({"unified": 2}, {"numa": "off"}, ["off"] * 2),
        ({"unified": 2}, {"threads": 5}, ["auto"] * 2),
        ({"unified": 2}, {"cores": 6}, ["auto"] * 2),
        ({"unified": 2}, {"devices": "cpu,cuda:0"}, ["auto"] * 2),
    ],
)
def test_nodes_are_pinned_where_each_role_divides_over_the_domains(placed, counts, flags, expected):
    assert placed(counts, **flags) == expected


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        pytest.param(os, "sched_getaffinity", {0, 1, 2, 3}, id="one domain"),
        pytest.param(os, "sched_getaffinity", {0, 1, 2, 3, 4}, id="unequal domains"),
        pytest.param(numa, "policy_domains", None, id="calls refused"),
        pytest.param(numa, "policy_domains", [0], id="numactl"),
        pytest.param(numa_layout, "usable_cores", 4, id="cpu limit"),
        pytest.param(numa_layout, "free_memory_bytes", 1000, id="memory limit"),
        pytest.param(shutil, "disk_usage", SimpleNamespace(free=-1e9), id="full disk"),
    ],
)
def test_nodes_are_not_pinned_on_a_host_that_does_not_suit(placed, monkeypatch, owner, name, value):
    monkeypatch.setattr(owner, name, lambda *_: value)
    assert placed({"unified": 2}) == ["auto"] * 2


def test_each_domain_must_have_room_for_its_weights_beside_the_kv(placed, sockets, tiny_model):
    weights_kb = (Path(tiny_model) / "model.safetensors").stat().st_size // 1024
    write_domain(sockets, 1, "4-7,12-15", free_kb=int(1.8 * weights_kb))
    assert placed({"unified": 2}) == ["auto"] * 2
    assert placed({"unified": 2}, quantization=Quantization.INT4) == ["0", "1"]
    assert placed({"unified": 4}, kv_memory_fraction=0.3) == ["0", "1", "0", "1"], "nodes on a domain share a copy"
    assert placed({"unified": 1}, tp=2) == ["0,1"], "a rank has only its shard"
    write_domain(sockets, 1, "4-7,12-15", free_kb=3 * weights_kb)
    assert placed({"unified": 2}) == ["0", "1"]
    assert placed({"unified": 2}, dtype=Dtype.FLOAT32) == ["auto"] * 2


def test_a_node_that_is_added_takes_the_domain_that_one_has_left():
    layout = ReplicaPlacer(NodeSettings(numa="0,1,2"), RoleParallelSettings())
    first, _, third = layout.add_replicas([], {"unified": 3})
    assert [each.settings.numa for each in layout.add_replicas([first, third], {"unified": 3})] == ["1"]


def test_a_pinned_rank_counts_physical_cores(sockets, monkeypatch):
    monkeypatch.setattr(numa, "pin", (pinned := []).append)
    assert numa_layout.place_process(NodeSettings(device="cpu", numa="0,1", tp=2), 1).cores == 4
    numa_layout.place_process(NodeSettings(devices="cuda:0,cpu", numa="0,1", tp=2), 0)
    assert [domain.number for domain in pinned] == [1]


@pytest.mark.parametrize(("flag", "complaint"), [("2", "domain 2, .* among 0, 1"), ("-1", "auto, off"), ("0,", "auto")])
def test_a_wrong_domain_is_refused(sockets, flag, complaint):
    with pytest.raises(SetupError, match=f"^--numa .*{complaint}"):
        numa_layout.domain_of(NodeSettings(numa=flag), 0)


def test_domains_are_refused_on_ray():
    with pytest.raises(SetupError, match=r"^--numa would have no effect"):
        unused_flags.check_ray(RaySettings("auto"), NodeSettings(numa="0"))


@pytest.fixture
def split_host(tmp_path):
    """Two CPUs of this host, and an environment in which Baton sees them as domains 0 and `ABSENT`."""
    if numa.policy_domains() != [] or not any(each.number == 0 and each.cores > 1 for each in numa.usable_domains()):
        pytest.skip("needs memory policies, and two cores in domain 0")
    cpus = sorted(os.sched_getaffinity(0))[:2]
    for number, cpu in zip((0, ABSENT), cpus, strict=True):
        write_domain(tmp_path, number, cpu)
    hook = f"import pathlib, baton_common.system.numa as numa; numa.ROOT = pathlib.Path({str(tmp_path)!r})"
    write(tmp_path / "hook/sitecustomize.py", hook)
    search_path = os.pathsep.join(filter(None, [str(tmp_path / "hook"), os.environ.get("PYTHONPATH")]))
    return cpus, os.environ | {"PYTHONPATH": search_path}


def observed(pid):
    """The affinities of all threads, and the memory policy and NUMA suffix of the packed weights."""
    affinities = {frozenset(os.sched_getaffinity(int(task.name))) for task in Path(f"/proc/{pid}/task").iterdir()}
    maps = Path(f"/proc/{pid}/numa_maps").read_text()
    return affinities, *re.search(r" (\S+) file=\S+/weights/\S+?(-numa\S+)? ", maps).groups()


@pytest.mark.slow
def test_serve_pins_a_node_and_one_whose_domain_is_refused_runs_unpinned(deployment, split_host):
    cpus, environment = split_host
    deployment.serve("--unified=2", env=environment)
    assert {seen[1]: (seen[0], seen[2]) for node in deployment.nodes() if (seen := observed(node["pid"]))} == {
        "prefer:0": ({frozenset(cpus[:1])}, "-numa0"),
        "default": ({frozenset(os.sched_getaffinity(0))}, None),
    }
    log = deployment.processes[0].log
    assert (log.count("running on NUMA domain 0"), log.count("which the system refuses")) == (1, 1)


def test_a_node_that_spans_domains_interleaves_its_memory(deployment, split_host):
    node = deployment.node("unified", env=split_host[1])
    eventually(lambda: "is ready" in node.log or node.poll() is not None)
    assert observed(node.pid) == ({frozenset(os.sched_getaffinity(0))}, "interleave:0", "-numa0")


@pytest.mark.slow
def test_a_restarted_node_returns_to_its_domain(deployment, split_host):
    cpus, environment = split_host
    [node] = deployment.serve("--unified=1", f"--numa=0,{ABSENT}", env=environment).nodes()
    os.kill(node["pid"], signal.SIGKILL)
    deployment.wait_for_nodes(1, without=node["id"])
    assert observed(deployment.nodes()[0]["pid"]) == ({frozenset(cpus[:1])}, "prefer:0", "-numa0")
