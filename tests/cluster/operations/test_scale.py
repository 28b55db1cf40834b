"""`baton scale` and the per-role TP and PP flags, on one machine."""

from contextlib import ExitStack

import psutil
import pytest

from tests.support.deployment import PATIENCE_S, eventually, has_ended
from tests.support.launched import LaunchedNodes
from tests.support.models import random_prompt
from tests.support.streams import Stream

PROMPT = random_prompt(100)


@pytest.fixture
def launched(tmp_path, cache_dir):
    return LaunchedNodes(tmp_path)


def roles(deployment):
    return sorted(node["role"] for node in deployment.nodes())


def scale(deployment, *flags):
    result = deployment.command("scale", *flags)
    assert result.returncode == 0, result.stderr
    return result.stdout


def refusal(deployment, *flags):
    result = deployment.command("scale", *flags)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    return line


@pytest.mark.slow
def test_a_cluster_grows_and_shrinks_under_streams_and_fails_none(deployment, launched, unified):
    deployment.serve("--unified=1", env=launched.environment)
    assert scale(deployment, "--unified=2") == "The cluster has 2 unified nodes.\n"
    first, second = deployment.nodes()
    with ExitStack() as stack:
        streams = [stack.enter_context(Stream(deployment, PROMPT, seed=seed)) for seed in range(4)]
        eventually(lambda: all(streams) and all(node["running"] for node in deployment.nodes()))
        leaving = psutil.Process(second["pid"])
        assert scale(deployment, "--unified=1") == "The cluster has 1 unified node.\n"
        assert [node["id"] for node in deployment.nodes()] == [first["id"]]
        assert not leaving.is_running()
        lengths = list(map(len, streams))
        eventually(lambda: all(len(stream) > length + 5 for stream, length in zip(streams, lengths, strict=True)))
        for stream in streams:
            stream.assert_same_as_on(unified)
    assert deployment.metric("moves_total") > 0
    assert deployment.metric("failovers_total") == 0


def test_counts_that_cannot_serve_are_refused_and_so_is_a_stranger(pair):
    before = [node["id"] for node in pair.nodes()]
    assert "needs both --prefill and --decode" in refusal(pair, "--decode=0")
    assert "Give the new size" in refusal(pair)
    assert "decode: Input should be less than" in refusal(pair, "--decode=9999")
    assert "cluster token differs" in refusal(pair, "--decode=2", "--cluster-token=another")
    assert pair.http.post("/cluster/scale", json={"decode": 2}).status_code == 401
    assert scale(pair, "--decode=1") == "The cluster has 1 prefill and 1 decode nodes.\n"
    assert [node["id"] for node in pair.nodes()] == before


@pytest.mark.slow
def test_a_master_that_was_started_by_hand_cannot_scale(deployment):
    deployment.master()
    deployment.wait_for_nodes(0)
    assert "Only a master of `baton serve` can scale" in refusal(deployment, "--decode=2")
    for body in ({}, {"decode": -1}, {"decode": "2"}):
        assert deployment.http.post("/cluster/scale", json=body).status_code == 400


@pytest.mark.slow
def test_the_last_node_stays_until_those_of_other_roles_have_joined(deployment, launched, unified):
    deployment.serve("--unified=1", "--failover-timeout=0", "--drain-timeout=1", env=launched.environment)
    with Stream(deployment, PROMPT) as stream:
        stream.goes_on()
        scale(deployment, "--unified=0", "--prefill=1", "--decode=1")
        assert roles(deployment) == ["decode", "prefill"]
        stream.goes_on()
        stream.assert_same_as_on(unified)


@pytest.mark.slow
def test_a_node_that_cannot_start_is_the_answer_and_is_not_tried_again(deployment, launched):
    launcher = deployment.serve("--unified=1", env=launched.environment).processes[0]
    (old,) = deployment.nodes()
    launched.flags.write_text(f"--kv-tokens={10**12}")
    complaint = refusal(deployment, "--unified=0", "--prefill=1", "--decode=1")
    assert "Too little memory" in complaint
    assert complaint.endswith("; the cluster has 1 unified node.")
    eventually(lambda: len(psutil.Process(launcher.pid).children()) == 2)
    assert "starts again" not in launcher.log
    assert [node["id"] for node in deployment.nodes()] == [old["id"]]
    assert deployment.complete(PROMPT).token_ids


@pytest.mark.slow
def test_a_later_scale_takes_over_from_one_that_is_stuck_and_a_shutdown_answers_it(deployment, launched):
    launcher = deployment.serve("--unified=1", env=launched.environment).processes[0]
    launched.hold.touch()

    def begin_to_grow():
        growing = deployment.background.submit(refusal, deployment, "--unified=2")
        eventually(lambda: len(psutil.Process(launcher.pid).children()) == 3)
        return growing

    stuck = begin_to_grow()
    assert "needs both" in refusal(deployment, "--unified=0")
    assert not stuck.done()
    scale(deployment, "--unified=1")
    assert "has taken over" in stuck.result()
    assert len(psutil.Process(launcher.pid).children()) == 2

    stuck = begin_to_grow()
    launcher.terminate()
    assert "shutting down" in stuck.result()
    assert launcher.wait(PATIENCE_S) == 0


@pytest.mark.slow
def test_a_new_master_scales_too_and_a_frozen_node_is_not_waited_for(deployment):
    launcher = deployment.serve("--unified=3", "--drain-timeout=0", "--node-timeout=5").processes[0]
    scale(deployment, "--unified=2")
    master = next(child for child in psutil.Process(launcher.pid).children() if "master" in child.cmdline())
    master.kill()
    eventually(lambda: has_ended(master))
    deployment.wait_for_nodes(2)
    assert deployment.http.get("/health").status_code == 200

    lost, kept = deployment.nodes()
    process = psutil.Process(lost["pid"])
    process.suspend()
    deployment.wait_for_nodes(1)
    scale(deployment, "--unified=1")
    assert [node["id"] for node in deployment.nodes()] == [kept["id"]]
    assert not process.is_running()


@pytest.mark.slow
def test_each_role_has_its_own_layout_and_so_has_a_node_that_is_added(deployment, unified):
    deployment.serve("--pp=2", "--prefill-pp=1", "--prefill-tp=2")
    scale(deployment, "--decode=2")
    layouts = sorted((node["role"], node["tp"], node["pp"]) for node in deployment.http.get("/model").json()["nodes"])
    assert layouts == [("decode", 1, 2), ("decode", 1, 2), ("prefill", 2, 1)]
    scale(deployment, "--decode=1")
    assert roles(deployment) == ["decode", "prefill"]
    assert deployment.complete(PROMPT, temperature=0, max_tokens=4) == unified.complete(
        PROMPT, temperature=0, max_tokens=4
    )
    assert deployment.metric("kv_transfer_bytes_total") > 0
