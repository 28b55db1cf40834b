"""Every family on the cuda backend, beside nodes on the CPU. Without TEST_DEVICE it runs in Triton's interpreter."""

import numpy as np
import pytest

from baton_common.settings import KernelBackendName
from tests.support.deployment import Deployment, eventually
from tests.support.devices import CUDA_DEVICE
from tests.support.engines import Probe
from tests.support.equivalence import assert_cluster_follows_transformers
from tests.support.families import FAMILIES
from tests.support.media import asking
from tests.support.models import random_prompt
from tests.support.streams import Stream

CUDA = "--kernels=cuda", f"--device={CUDA_DEVICE}", "--max-num-seqs=4"
PATIENT = "--node-timeout=170", "--handoff-timeout=170"


@pytest.mark.parametrize("name", FAMILIES)
def test_the_checkpoints_own_precision_stays_near_the_cpu(name, family, cache_dir):
    prompts = [random_prompt(length) for length in (1, 33, 70)]
    probe = Probe(family(name), cache_dir, kernels=KernelBackendName.CUDA, device=CUDA_DEVICE, max_num_seqs=4)
    assert probe.engine.numerics.startswith("cuda/")
    cpu = Probe(family(name), cache_dir)
    for token_ids, logits in probe.generate(prompts, 3):
        np.testing.assert_allclose(logits[-1], cpu.generate([token_ids[:-1]], 1)[0][1][0], atol=0.25)


@pytest.mark.parametrize("on_gpu", ["prefill", "decode"])
@pytest.mark.parametrize("name", FAMILIES)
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


@pytest.mark.skipif(CUDA_DEVICE == "cpu", reason="it needs a GPU")
def test_two_nodes_find_the_gpu_by_themselves_and_share_it(default_model, tmp_path):
    with Deployment(default_model, tmp_path) as cluster:
        cluster.serve("--device=auto")
        assert [node["numerics"][:5] for node in cluster.nodes()] == ["cuda/"] * 2
        assert "without CUDA graphs" not in cluster.processes[0].log
        (choice,), _ = cluster.choices(asking("What is the capital of France?"), temperature=0)
        assert "Paris" in choice["message"]["content"]
