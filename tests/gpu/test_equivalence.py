"""Nodes on the cuda backend, beside nodes on the CPU. Without TEST_DEVICE they run in Triton's interpreter."""

from itertools import product

import pytest

from tests.support.deployment import Deployment, eventually
from tests.support.devices import CUDA_DEVICE
from tests.support.equivalence import assert_cluster_follows_transformers
from tests.support.streams import Stream

CUDA = "--kernels=cuda", f"--device={CUDA_DEVICE}", "--max-num-seqs=4", "--kv-tokens=8192"
PATIENT = "--node-timeout=170", "--handoff-timeout=170"


# Each kind of KV, and each kind of encoder.
DECODERS = "llama3", "deepseek-v3", "qwen3.5-moe", "gpt-oss"
PREFILLERS = "gemma4", "qwen3.5-vision", "smolvlm", "gemma3-vision", "gemma4-clipped", "qwen3-vl", "qwen2-audio"


@pytest.mark.parametrize(("name", "on_gpu"), [*product(DECODERS, ["decode"]), *product(PREFILLERS, ["prefill"])])
def test_a_cluster_of_both_kinds_follows_transformers_and_outlives_its_decode_node(name, on_gpu, family, tmp_path):
    with Deployment(family(name), tmp_path) as cluster:
        cluster.master(*PATIENT)
        for role in ("prefill", "decode"):
            node = cluster.node(role, "--dtype=float32", *(CUDA if role == on_gpu else ()), unhurried=True)
        cluster.wait_for_nodes(2)
        assert cluster.nodes(on_gpu)[0]["numerics"].startswith("cuda/")
        prompt, _ = assert_cluster_follows_transformers(cluster, name, max_tokens=6)
        with Stream(cluster, prompt) as stream:
            eventually(lambda: len(stream) > 2)
            node.kill()
            eventually(lambda: cluster.metric("failovers_total"))
            stream.goes_on()
        assert stream.reader.result() is None
        cluster.wait_until_clean()
