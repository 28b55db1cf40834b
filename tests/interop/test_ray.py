"""`baton serve` on a real Ray cluster."""

import json
import signal
from contextlib import ExitStack

import psutil
import pytest

from tests.support.backend_suite import endless, engine_of
from tests.support.deployment import PATIENCE_S, Deployment, eventually, has_ended
from tests.support.gguf_files import load_random_model, save_gguf
from tests.support.models import CONTEXT, random_prompt
from tests.support.programs import program
from tests.support.ray_cluster import RayDeployment
from tests.support.streams import Stream

PROMPT = random_prompt(100)


@pytest.fixture
def cluster(tiny_model, tmp_path):
    with RayDeployment(tiny_model, tmp_path) as cluster:
        yield cluster


@pytest.fixture
def two_ranks(tiny_model, tmp_path_factory):
    with Deployment(tiny_model, tmp_path_factory.mktemp("reference")) as deployment:
        yield deployment.serve("--unified=1", "--tp=2")


def rank_processes(cluster):
    return [psutil.Process(rank["pid"]) for ranks in cluster.ranks().values() for rank in ranks]


def test_a_group_spans_two_raylets_and_losing_one_fails_no_stream_and_its_node_is_replaced(cluster, two_ranks):
    head, other = cluster.add_raylet(cpus=4), cluster.add_raylet(cpus=1)
    launcher = cluster.serve("--unified=2", "--tp=2").processes[0]
    hosts = cluster.rank_hosts()
    packed, spanning = sorted(hosts, key=hosts.get)
    assert (hosts[packed], hosts[spanning]) == ([head.address] * 2, [head.address, other.address])

    with ExitStack() as stack:
        streams = [stack.enter_context(Stream(cluster, PROMPT, seed=seed)) for seed in range(4)]
        eventually(lambda: all(streams) and all(node["running"] for node in cluster.nodes()))
        other.link_down()
        cluster.remove_raylet(other)
        cluster.wait_for_nodes(1, without=spanning)
        lengths = list(map(len, streams))
        eventually(lambda: all(len(stream) > length + 5 for stream, length in zip(streams, lengths, strict=True)))
        for stream in streams:
            stream.close()
        for stream in streams:
            stream.assert_same_as_on(two_ranks)
    assert cluster.metric("failovers_total") > 0

    eventually(lambda: "The unified node starts once there is room." in launcher.log)
    third = cluster.add_raylet(cpus=2)
    cluster.wait_for_nodes(2)
    assert sorted(cluster.rank_hosts().values()) == [[head.address] * 2, [third.address] * 2]
    assert packed in cluster.ranks()


def test_without_counts_one_unified_node_starts_where_two_nodes_have_no_room(cluster):
    cluster.add_raylet(cpus=2)  # of which one is the master's
    assert "the layout is one unified node, since Ray" in cluster.serve().processes[0].log
    assert [node["role"] for node in cluster.nodes()] == ["unified"]


def test_scale_takes_what_ray_has_and_gives_it_back(cluster, unified, tmp_path):
    head, other = cluster.add_raylet(cpus=2), cluster.add_raylet(cpus=2)
    (tmp_path / "common.py").write_text("raise SystemExit('the wrong common')")
    launcher = cluster.serve("--ray-address=auto", "--host=0.0.0.0", "--log-format=json", cwd=tmp_path).processes[0]
    assert cluster.complete(PROMPT) == unified.complete(PROMPT)
    assert cluster.metric("kv_transfer_bytes_total") > 0

    assert cluster.command("scale", "--decode=2").stdout == "The cluster has 1 prefill and 2 decode nodes.\n"
    assert sorted(cluster.rank_hosts().values()) == [[head.address], [other.address], [other.address]]
    for process in rank_processes(cluster):
        assert cluster.token not in " ".join(process.cmdline())
        assert ("--cores=1" in process.cmdline()) or f"--advertise={other.address}:0" in process.cmdline()
    assert {"prefill", "decode"} < {json.loads(line)["process"] for line in launcher.log.splitlines()}

    complaint = cluster.command("scale", "--decode=4").stderr
    assert "2 more ranks need 2 CPUs" in complaint
    assert f"0 CPUs on {head.address}, 0 CPUs on {other.address} free" in complaint
    assert "2 more ranks need 2 CPUs" in cluster.command("scale", "--prefill=3", "--decode=1").stderr
    assert len(cluster.nodes()) == 3

    cluster.launched.flags.write_text(f"--kv-tokens={10**12}")
    assert "Too little memory" in cluster.command("scale", "--prefill=2", "--decode=1").stderr
    cluster.launched.flags.write_text("")
    assert cluster.command("scale", "--prefill=2").stdout == "The cluster has 2 prefill and 1 decode nodes.\n"
    with Stream(cluster, PROMPT) as stream:
        stream.goes_on()
        assert cluster.command("drain", cluster.nodes("decode")[0]["id"]).returncode == 0
        stream.goes_on()
        stream.assert_same_as_on(unified)
    cluster.wait_for_nodes(3)
    assert cluster.metric("failovers_total") == 0


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL], ids=lambda ending: ending.name)
def test_a_group_is_spread_on_request_and_nothing_outlives_serve(ending, cluster):
    head, other = cluster.add_raylet(cpus=4), cluster.add_raylet(cpus=1)
    flags = "--unified=1", "--tp=2", "--ray-placement=spread", f"--tp-master-addr={other.address}:29500"
    launcher = cluster.serve(*flags).processes[0]
    assert list(cluster.rank_hosts().values()) == [[other.address, head.address]]
    assert cluster.complete(PROMPT).token_ids
    assert cluster.free_cpus() == 2
    ranks = rank_processes(cluster)
    assert all(f"--tp-master-addr={other.address}:29500" in rank.cmdline() for rank in ranks)
    processes = *ranks, *(rank.parent() for rank in ranks), *psutil.Process(launcher.pid).children()

    launcher.send_signal(ending)
    assert launcher.wait(PATIENCE_S) == (0 if ending == signal.SIGTERM else -ending)
    eventually(lambda: all(map(has_ended, processes)))
    eventually(lambda: cluster.free_cpus() == 5)


def test_another_engine_runs_on_each_host_and_its_stream_survives_the_loss_of_one(tmp_path):
    file = save_gguf(load_random_model(tmp_path), tmp_path / "tiny.gguf")
    with RayDeployment(file, tmp_path) as cluster:
        cluster.add_raylet(cpus=1)
        hosts = [cluster.add_raylet(cpus=1) for _ in range(2)]
        flags = "--backend=llama-cpp", f"--backend-program={program('llama-server')}", f"--max-model-len={CONTEXT}"
        launcher = cluster.serve("--unified=2", *flags).processes[0]
        with endless(cluster) as stream:
            (node,) = (node for node in cluster.nodes() if node["id"] == stream.node_ids[0])
            engine = engine_of(node)
            (host,) = (host for host in hosts if f"--advertise={host.address}:0" in engine.parent().cmdline())
            host.link_down()
            cluster.remove_raylet(host)
            stream.read_beyond(node["id"])

        cluster.add_raylet(cpus=1)
        cluster.wait_for_nodes(2, without=node["id"])
        engines = list(map(engine_of, cluster.nodes()))
        launcher.terminate()
        assert launcher.wait(PATIENCE_S) == 0
        eventually(lambda: all(map(has_ended, engines)) and cluster.free_cpus() == 3)


def test_what_cannot_work_is_said_in_a_sentence(cluster):
    on_ray, host = f"--ray-address={cluster.ray_address}", f"--host={cluster.head.address}"
    assert f"Cannot reach Ray's head at {cluster.ray_address}" in cluster.refusal(on_ray)
    assert "Could not find any running Ray instance" in cluster.refusal("--ray-address=auto")

    head, other = cluster.add_raylet(cpus=2), cluster.add_raylet(cpus=1)
    for token in ("", "wrong"):
        assert "Ray wants its own token" in cluster.refusal(on_ray, env={"RAY_AUTH_TOKEN": token})
    assert cluster.refusal(on_ray).endswith(f"cannot reach a master on 127.0.0.1; give --host {head.address}.")
    assert cluster.refusal(on_ray, host, "--decode-tp=2") == (
        "baton: Too few resources on Ray: 3 more ranks need 3 CPUs, but beside --master-cpus it has "
        f"1 CPU on {head.address}, 1 CPU on {other.address} free."
    )
    assert "need 2 CPUs and 2 GPUs" in cluster.refusal(on_ray, host, "--device=cuda")
    assert f"--master-cpus is 3, but {head.address} has 2 CPUs" in cluster.refusal(on_ray, host, "--master-cpus=3")
    complaint = cluster.refusal(on_ray, host, "--unified=1", "--tp=2", "--tp-master-addr=10.0.0.99")
    assert "Cannot listen on host '10.0.0.99'" in complaint
    complaint = cluster.refusal(on_ray, host, "--tp=2", "--backend=vllm", f"--backend-program={program('false')}")
    assert "vllm starts its own ranks" in complaint
