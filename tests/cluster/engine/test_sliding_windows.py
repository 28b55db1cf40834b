"""A model with five sliding layers in six, as Gemma has."""

import pytest
import torch
import transformers as hf

from tests.support.deployment import Deployment, eventually
from tests.support.engines import Probe
from tests.support.models import VOCAB_SIZE, random_prompt, save
from tests.support.streams import Stream

WINDOW, PAGE = 128, 16
LAYER_BYTES = 2 * 16 * 2  # of one position


@pytest.fixture(scope="module")
def model(tmp_path_factory, cache_dir):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = hf.Gemma3TextConfig(
        vocab_size=VOCAB_SIZE, num_hidden_layers=6, head_dim=16, sliding_window=WINDOW, initializer_range=0.15, **sizes
    )
    assert config.layer_types.count("sliding_attention") == 5
    return save(hf.Gemma3ForCausalLM(config), tmp_path_factory.mktemp("sliding"))


@pytest.fixture(scope="module")
def cluster(model, tmp_path_factory):
    with Deployment(model, tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.master()
        for role in ("prefill", "decode"):
            cluster.node(role, f"--page-size={PAGE}", "--chunk-tokens=64", unhurried=True)
        cluster.wait_for_nodes(2)
        yield cluster


@pytest.fixture(scope="module")
def alone(model, cache_dir):
    """The tokens that one engine gives a prompt, with the seed 0."""
    probe = Probe(model, cache_dir, no_prefix_cache=True)
    return lambda prompt, count=24: probe.generate([prompt], count)[0][0][len(prompt) :]


@pytest.mark.slow
def test_eight_windows_hold_and_send_under_a_third_of_the_bytes(cluster, alone):
    prompt, sent_before = random_prompt(8 * WINDOW), cluster.metric("kv_transfer_bytes_total")
    with Stream(cluster, prompt, seed=0) as stream:
        eventually(lambda: len(stream) > 5)
        (node,) = cluster.nodes("decode")
        sent_bytes = cluster.metric("kv_transfer_bytes_total") - sent_before
    pages = node["pages"]["held"]
    assert pages * PAGE > len(prompt)
    assert (pages + 5 * node["window_pages"]["held"]) / (6 * pages) < 1 / 3
    assert len(prompt) * LAYER_BYTES < sent_bytes < 6 * len(prompt) * LAYER_BYTES / 3
    assert stream.token_ids[0][:5] == alone(prompt, 5)
    cluster.wait_until_clean()


def test_a_repeat_and_a_next_turn_hit_the_cache_and_send_only_what_is_new(cluster, alone):
    def ask(prompt):
        before, answer = cluster.metric("kv_transfer_bytes_total"), cluster.complete(prompt, cache_salt="", seed=0)
        assert answer.token_ids == alone(prompt)
        sent_tokens = (cluster.metric("kv_transfer_bytes_total") - before) / (6 * LAYER_BYTES)
        return answer.usage["prompt_tokens_details"]["cached_tokens"], sent_tokens

    prompt = random_prompt(3 * WINDOW + 5)
    assert ask(prompt)[0] == 0
    assert ask(prompt) == (3 * WINDOW, 5)
    assert ask([*prompt, *random_prompt(40)]) == (3 * WINDOW, 45)
    cluster.wait_until_clean()


def test_a_drain_moves_the_window_of_each_choice(cluster):
    with Stream(cluster, random_prompt(2 * WINDOW), n=2) as stream:
        eventually(lambda: len(stream) > 10)
        assert cluster.command("drain", cluster.nodes("decode")[0]["id"]).returncode == 0
        stream.goes_on()
        assert (cluster.metric("moves_total"), cluster.metric("failovers_total")) == (1, 0)
        stream.assert_same_as_on(cluster)
    cluster.wait_until_clean()
