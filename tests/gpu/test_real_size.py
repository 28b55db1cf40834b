"""A prefill and a decode node on one GPU, with random weights of Llama-3.1-8B's shape."""

import os
import random
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from benchmarks.random_model import VOCAB_SIZE, save_random_model
from tests.support.deployment import Deployment, eventually
from tests.support.devices import CUDA_DEVICE
from tests.support.equivalence import scored_answer

pytestmark = [pytest.mark.skipif(CUDA_DEVICE == "cpu", reason="it needs a GPU"), pytest.mark.xdist_group("real size")]
OPTIONS = {"max_tokens": 400, "temperature": 0.8, "top_p": 0.95}


def random_prompt(length):
    return random.Random(length).choices(range(VOCAB_SIZE - 1), k=length)


PROMPT = random_prompt(1500)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, cache_dir):
    if torch.cuda.mem_get_info()[1] < 70e9:
        pytest.skip("it needs a GPU of 80 GB")
    model = save_random_model(Path(os.environ.get("GPU_MODEL") or tmp_path_factory.mktemp("model")))
    with Deployment(model, tmp_path_factory.mktemp("cluster")) as deployment:
        yield deployment.serve("--device=auto", "--kv-tokens=50000", "--max-num-seqs=80")


@pytest.fixture(scope="module")
def alone(cluster):
    return scored_answer(cluster, PROMPT, **OPTIONS)[:2]


def test_the_nodes_find_the_gpu_and_hand_kv_over_on_it(cluster, alone):
    assert [
        (node["role"], node["numerics"][:5]) for node in sorted(cluster.nodes(), key=lambda node: node["role"])
    ] == [
        ("decode", "cuda/"),
        ("prefill", "cuda/"),
    ]
    assert cluster.metric("kv_transfers_total", transport="cuda-ipc") == cluster.metric("kv_transfers_total") > 0
    assert "without CUDA graphs" not in cluster.processes[0].log


def test_the_logprobs_are_as_close_to_float32_as_those_of_transformers(cluster, alone):
    token_ids, logprobs = alone
    model = transformers.AutoModelForCausalLM.from_pretrained(cluster.model, dtype=torch.bfloat16, device_map="cuda")

    def scores():
        with torch.no_grad():
            logits = model(torch.tensor([PROMPT + token_ids[:-1]], device="cuda"), logits_to_keep=len(token_ids)).logits
        return logits[0].float().log_softmax(-1)[range(len(token_ids)), token_ids].cpu().numpy()

    def widened(module, inputs):  # one module at a time, since the GPU has no room for them all
        module.float()

    rounded = scores()
    for module in (model.model.embed_tokens, *model.model.layers, model.model.norm, model.lm_head):
        module.register_forward_pre_hook(widened)
        module.register_forward_hook(lambda module, inputs, output: module.bfloat16() and None)
    exact = scores()
    ours, theirs = (np.abs(each - exact).mean() for each in (logprobs, rounded))
    print(f"mean error of a logprob: {ours:.4f}, and in transformers {theirs:.4f}")
    assert ours < theirs < exact.std() / 2


def test_an_answer_is_the_same_among_64_others(cluster, alone):
    others = [cluster.submit(random_prompt(10 + 7 * n), max_tokens=300 + 2 * n, seed=n) for n in range(64)]
    assert scored_answer(cluster, PROMPT, **OPTIONS)[:2] == alone
    assert [len(each.result().token_ids) for each in others] == [300 + 2 * n for n in range(64)]


def test_a_prefill_gives_the_logprobs_that_the_decodes_gave(cluster, alone):
    token_ids, logprobs = alone
    (choice,), _ = cluster.choices(PROMPT + token_ids, echo=True, logprobs=0, max_tokens=0)
    assert choice["logprobs"]["token_logprobs"][len(PROMPT) :] == logprobs


def test_an_answer_is_the_same_across_a_kill_and_the_new_node_finds_the_weights(cluster, alone):
    (victim,), token_ids, logprobs, nodes = cluster.nodes("decode"), [], [], []
    for chunk in cluster.chunks(PROMPT, logprobs=0, return_node_ids=True, **OPTIONS):
        for choice in chunk["choices"]:
            if len(token_ids) < 50 <= len(token_ids) + len(choice["token_ids"]):
                os.kill(victim["pid"], signal.SIGKILL)
            token_ids += choice["token_ids"]
            logprobs += choice["logprobs"]["token_logprobs"] if choice["logprobs"] else []
            nodes += choice["node_ids"]
    assert (token_ids, logprobs) == alone
    assert nodes[40] == victim["id"] != nodes[-1]
    cluster.wait_for_nodes(2, without=victim["id"])
    eventually(lambda: cluster.nodes("decode"))
    assert scored_answer(cluster, PROMPT, **OPTIONS)[:2] == alone
