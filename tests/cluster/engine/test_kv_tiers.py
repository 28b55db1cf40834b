"""KV that comes back from disk, from host memory or from a peer must give the bits that computing it gives."""

import os

import pytest

from tests.support.deployment import Deployment, eventually
from tests.support.models import random_prompt, save_random_model
from tests.support.streams import Stream

PAGE = 16
SCORED = {"cache_salt": "", "logprobs": 1, "max_tokens": 40}


def answer(cluster, prompt, **options):
    """The choices with their logprobs, and how many tokens were cached."""
    choices, usage = cluster.choices(prompt, **SCORED | options)
    return choices, usage["prompt_tokens_details"]["cached_tokens"]


def next_turn(cluster, opening):
    return [*opening, *answer(cluster, opening)[0][0]["token_ids"], *random_prompt(5)]


def wait_until_saved(cluster, folder):
    cluster.wait_until_clean()
    marker, files = random_prompt(PAGE + 1, seed=len(cluster.processes)), len(list(folder.glob("kv-*/*")))
    cluster.complete(marker, max_tokens=1)  # whose page is saved after all earlier ones
    eventually(lambda: len(now := list(folder.glob("kv-*/*"))) > files and not any("." in each.name for each in now))


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        (None, []),
        pytest.param(None, ["--tp=2", "--pp=2"], marks=pytest.mark.slow),
        pytest.param("gemma3", [], marks=pytest.mark.slow),
        pytest.param("gemma3", ["--pp=2", "--kv-cache-dtype=int8"], marks=pytest.mark.slow),
        pytest.param("qwen3.5", [], marks=pytest.mark.slow),
        pytest.param("qwen3.5", ["--pp=2"], marks=pytest.mark.slow),
        pytest.param("qwen3.5", ["--kernels=reference"], marks=pytest.mark.slow),
    ],
    ids=str,
)
@pytest.mark.slow
def test_a_conversation_goes_on_from_disk_after_its_node_was_killed(name, flags, tiny_model, family, tmp_path):
    folder, opening = tmp_path / "kv", random_prompt(200)
    flags = f"--kv-cache-dir={folder}", f"--page-size={PAGE}", *flags
    with Deployment(family(name) if name else tiny_model, tmp_path) as cluster:
        cluster.master()
        node = cluster.node("unified", *flags)
        cluster.wait_for_nodes(1)
        prompts = [next_turn(cluster, start) for start in (opening, opening[1:], opening[2:])]
        cold = [answer(cluster, prompt, cache_salt="cold")[0] for prompt in prompts]
        wait_until_saved(cluster, folder)
        node.kill()
        cluster.wait_for_nodes(0)
        cluster.node("unified", *flags)
        cluster.wait_for_nodes(1)

        def check(number, cached, **options):
            choices, found = answer(cluster, prompts[number], **options)
            assert found == cached
            if "--kernels=reference" not in flags:  # which is not exact
                assert choices == cold[number]

        check(0, 224)
        assert cluster.metric("tokens_loaded_total") == 224
        check(1, 0, cache_salt="another tenant")
        for file in folder.glob("kv-*/*"):
            os.truncate(file, file.stat().st_size - 1)
        check(2, 0)
        cluster.wait_until_clean()


@pytest.mark.slow
def test_a_disk_that_hangs_costs_a_moment_and_other_weights_find_nothing(deployment, unified, tmp_path):
    folder, prompt = tmp_path / "kv", random_prompt(200)
    deployment.master()
    for turn, model in enumerate([None, save_random_model(tmp_path / "other", seed=1), None]):
        node = deployment.node("unified", f"--kv-cache-dir={folder}", f"--page-size={PAGE}", model=model)
        deployment.wait_for_nodes(1)
        for file in list(folder.glob("kv-*/*")) if turn == 2 else ():
            file.unlink()
            os.mkfifo(file)
        choices, cached = answer(deployment, prompt)
        assert (choices == answer(unified, prompt)[0], cached) == (model is None, 0)
        wait_until_saved(deployment, folder)
        node.kill()
        deployment.wait_for_nodes(0)
    assert "slower than computing" in node.log


@pytest.mark.slow
def test_host_memory_keeps_what_the_pool_cannot(deployment, unified):
    deployment.serve("--kv-tokens=512", "--kv-host-gb=0.1", f"--page-size={PAGE}")
    prompts = [random_prompt(400, seed) for seed in range(4)]
    assert [answer(deployment, prompt)[1] for prompt in prompts] == [0] * 4
    assert [answer(deployment, prompt) for prompt in prompts] == [(answer(unified, each)[0], 384) for each in prompts]


@pytest.mark.parametrize(
    "name", [None, *(pytest.param(each, marks=pytest.mark.slow) for each in ("gemma3", "qwen3.5"))]
)
def test_a_new_node_pulls_a_prefix_and_a_failover_finds_its_replica(name, tiny_model, family, tmp_path):
    prompt, flags = random_prompt(400), (f"--page-size={PAGE}", "--chunk-tokens=32")
    with Deployment(family(name) if name else tiny_model, tmp_path) as cluster:
        cluster.master("--itl-slo=0.05")
        decode = cluster.node("unified", *flags, unhurried=True)
        cluster.node("prefill", *flags, unhurried=True)
        cluster.wait_for_nodes(2)
        cold, _ = answer(cluster, prompt, max_tokens=2)
        (holder,) = cluster.nodes("unified")
        assert (holder["tokens_computed"] >= len(prompt), cluster.nodes("prefill")[0]["tokens_computed"]) == (True, 0)

        assert cluster.command("role", holder["id"], "decode").returncode == 0
        assert answer(cluster, prompt, max_tokens=2) == (cold, 384)
        assert cluster.metric("kv_copy_bytes_total", purpose="pull") > 0

        with Stream(cluster, prompt, cache_salt="") as stream:
            eventually(lambda: len(stream) > 100)
            copied = cluster.metric("kv_copy_bytes_total", purpose="replica")
            eventually(lambda: cluster.metric("kv_copy_bytes_total", purpose="replica") > copied)
            before = cluster.nodes("prefill")[0]["tokens_computed"] - cluster.metric("tokens_generated_total")
            decode.kill()
            eventually(lambda: cluster.metric("failovers_total") == 1)
            stream.goes_on()
            stream.close()
            cluster.wait_until_clean()
            recomputed = cluster.nodes()[0]["tokens_computed"] - cluster.metric("tokens_generated_total") - before
            assert recomputed < 80
        assert stream.token_ids[0] == cluster.complete(prompt, max_tokens=len(stream)).token_ids
