"""Each family through a prefill and a decode node, and through the loss of the decode node."""

import pytest
import torch

from tests.support.deployment import Deployment, eventually
from tests.support.equivalence import assert_cluster_follows_transformers, expected_logprobs, scored_answer
from tests.support.families import CONV_WIDTH, FAMILIES, SHORT_CONTEXT, load_oracle
from tests.support.long_tail import ARCHITECTURES, save_architecture
from tests.support.models import random_prompt
from tests.support.streams import Stream

IN_CI = {"qwen3.5"}
CHUNK = 24
IN_FLOAT32 = "--cpu-isa=baseline"


@pytest.mark.parametrize(
    "name", [each if each in IN_CI else pytest.param(each, marks=pytest.mark.slow) for each in FAMILIES]
)
def test_logprobs_follow_transformers_and_a_failover_changes_no_token(name, family, tmp_path):
    with Deployment(family(name), tmp_path) as cluster:
        cluster.master()
        cluster.node("prefill", IN_FLOAT32, "--page-size=16", "--chunk-tokens=37", unhurried=True)
        decode = cluster.node("decode", IN_FLOAT32, unhurried=True)
        cluster.wait_for_nodes(2)
        prompt, token_ids = assert_cluster_follows_transformers(cluster, name, 0.05, max_tokens=10)
        assert cluster.metric("media_encoded_total", role="decode") == 0

        with Stream(cluster, prompt) as stream:
            eventually(lambda: len(stream) > 5)
            decode.kill()
            eventually(lambda: cluster.metric("failovers_total") == 1 and len(stream) > len(token_ids))
            stream.goes_on()
            stream.assert_same_as_on(cluster)
        assert stream.token_ids[0][: len(token_ids)] == token_ids
        cluster.wait_until_clean()


@pytest.mark.parametrize("model_type", ARCHITECTURES)
@pytest.mark.slow
def test_a_class_of_transformers_keeps_the_handoff_and_the_failover(model_type, tmp_path):
    folder, prompt = save_architecture(model_type, tmp_path / "model"), random_prompt(150)
    with Deployment(folder, tmp_path) as cluster:
        cluster.master()
        cluster.node("prefill", unhurried=True)
        decode = cluster.node("decode", unhurried=True)
        cluster.wait_for_nodes(2)
        assert [node["implementation"] for node in cluster.nodes()] == ["transformers"] * 2
        assert "slower and not bit-exact" in decode.log
        assert_cluster_follows_transformers(cluster, model_type, 0.05)
        with Stream(cluster, prompt, max_tokens=1800, temperature=0) as stream:  # OPT has 2,048 positions
            eventually(lambda: len(stream) > 5)
            decode.kill()
            eventually(lambda: cluster.metric("failovers_total") == 1)
            stream.goes_on()
        token_ids = list(stream.token_ids[0])
        expected = expected_logprobs(load_oracle(folder), {"input_ids": torch.tensor([prompt])}, token_ids)
        assert (expected.max(axis=1) - expected[range(len(token_ids)), token_ids]).max() < 0.05
        cluster.wait_until_clean()


@pytest.mark.slow
def test_longrope_follows_transformers_on_both_sides_of_its_short_context(family, tmp_path):
    oracle = load_oracle(family("phi3"))
    with Deployment(family("phi3"), tmp_path) as cluster:
        cluster.master()
        cluster.node("prefill", IN_FLOAT32)
        cluster.node("decode", IN_FLOAT32, "--speculative=ngram", unhurried=True)
        cluster.wait_for_nodes(2)
        for length in (SHORT_CONTEXT - 9, SHORT_CONTEXT - 1, SHORT_CONTEXT, SHORT_CONTEXT + 1):
            prompt, computed = [ord("a")] * length, cluster.nodes("decode")[0]["tokens_computed"]
            as_drafted = {str(ord("a")): 100}
            options = {"n": 2, "max_tokens": 14, "logprobs": 0, "logit_bias": as_drafted}
            for choice in cluster.choices(prompt, **options)[0]:
                for at, logprob in enumerate(choice["logprobs"]["token_logprobs"]):
                    inputs = {"input_ids": torch.tensor([prompt + choice["token_ids"][:at]])}
                    assert logprob == pytest.approx(expected_logprobs(oracle, inputs, [0])[0, ord("a")], abs=0.05)
            cluster.wait_until_clean()
            recomputed = cluster.nodes("decode")[0]["tokens_computed"] - computed > length
            assert recomputed == (length <= SHORT_CONTEXT)
        assert cluster.metric("tokens_drafted_total") > 0


@pytest.fixture(scope="module")
def hybrid_alone(family, tmp_path_factory):
    with Deployment(family("qwen3.5"), tmp_path_factory.mktemp("alone")) as deployment:
        yield deployment.serve("--unified=1", "--no-prefix-cache")


@pytest.fixture(scope="module")
def hybrid(family, tmp_path_factory):
    with Deployment(family("qwen3.5"), tmp_path_factory.mktemp("hybrid")) as cluster:
        cluster.master("--local-prefill=auto")
        for role in ("prefill", "decode"):
            cluster.node(role, "--page-size=8", f"--chunk-tokens={CHUNK}", "--max-num-seqs=8", unhurried=True)
        cluster.wait_for_nodes(2)
        yield cluster


@pytest.mark.slow
def test_short_prompts_join_a_running_batch_in_slots_that_others_have_used(family, hybrid_alone, tmp_path):
    with Deployment(family("qwen3.5"), tmp_path) as cluster:
        cluster.master()
        cluster.node("prefill", "--max-num-seqs=1", f"--chunk-tokens={CHUNK}")
        cluster.node("decode", "--max-num-seqs=2", unhurried=True)
        cluster.wait_for_nodes(2)
        with Stream(cluster, random_prompt(40)) as neighbour:
            neighbour.goes_on()
            for length in (CHUNK + 1, 1, 2, CONV_WIDTH - 1, CONV_WIDTH, CONV_WIDTH + 1, CHUNK - 1, CHUNK):
                transfers, prompt = cluster.metric("kv_transfers_total"), random_prompt(length)
                assert scored_answer(cluster, prompt, max_tokens=6) == scored_answer(hybrid_alone, prompt, max_tokens=6)
                assert cluster.metric("kv_transfers_total") == transfers + 1
            neighbour.assert_same_as_on(hybrid_alone)
        cluster.wait_until_clean()


def test_a_hit_ends_at_a_snapshot_and_the_master_knows_where_there_is_none(hybrid, hybrid_alone):
    def cached_tokens(prompt):
        answer = hybrid.complete(prompt, cache_salt="")
        assert answer.token_ids == hybrid_alone.complete(prompt).token_ids
        return answer.usage["prompt_tokens_details"]["cached_tokens"], answer.token_ids

    prompt = random_prompt(203)
    cold, answer = cached_tokens(prompt)
    assert cold == hybrid.metric("local_prefills_total") == 0
    assert cached_tokens([*prompt, *answer, 1, 2])[0] in (200, 224)  # on prefill, or where the answer was written
    local_prefills = hybrid.metric("local_prefills_total")
    # Both nodes have these pages, and neither the state at their end, until a prompt has parted there.
    assert cached_tokens([*prompt[:130], 1])[0] == 72
    assert hybrid.metric("local_prefills_total") == local_prefills
    assert cached_tokens([*prompt[:130], 2])[0] == 128
    hybrid.wait_until_clean()


def test_a_drain_moves_each_choices_recurrent_state(hybrid, hybrid_alone):
    with Stream(hybrid, random_prompt(50), n=2) as stream:
        eventually(lambda: len(stream) > 10)
        assert hybrid.command("drain", hybrid.nodes("decode")[0]["id"]).returncode == 0
        stream.goes_on()
        assert (hybrid.metric("moves_total"), hybrid.metric("failovers_total")) == (1, 0)
        stream.assert_same_as_on(hybrid_alone)
    hybrid.wait_until_clean()
