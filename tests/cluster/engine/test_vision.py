"""Pictures and video of the Qwen and Gemma families, through real nodes."""

from shutil import copytree

import pytest

from tests.support import media, vision
from tests.support.deployment import Deployment, assert_error
from tests.support.equivalence import assert_cluster_follows_transformers, scored_answer

pytestmark = pytest.mark.slow

EXACT = "--cpu-isa=baseline", "--page-size=8", "--chunk-tokens=11"


@pytest.mark.parametrize(
    ("name", "prefill", "decode"),
    [
        *((name, (), ()) for name in vision.NAMES),
        ("qwen3-vl", ["--pp=2"], ["--tp=2"]),
        ("qwen3.5-vision", ["--tp=2"], ["--pp=2"]),
        ("gemma3-vision", ["--pp=2"], ["--tp=2"]),
        ("gemma4-vision", ["--tp=2"], ["--pp=2"]),
    ],
)
def test_logprobs_follow_transformers_and_a_cached_prompt_changes_none(name, prefill, decode, family, tmp_path):
    with Deployment(family(name), tmp_path) as cluster:
        cluster.master()
        cluster.node("prefill", *EXACT, *prefill)
        cluster.node("decode", *EXACT, *decode)
        cluster.wait_for_nodes(2)
        prompt, _ = assert_cluster_follows_transformers(cluster, name, tolerance=0.02)
        (*cold, _), (*warm, usage) = (scored_answer(cluster, prompt, cache_salt="") for _ in range(2))
        assert warm == cold
        assert usage["prompt_tokens_details"]["cached_tokens"] >= usage["prompt_tokens"] - 8
        cluster.wait_until_clean()


def test_without_the_towers_tensors_a_picture_gets_400_and_text_an_answer(family, tmp_path):
    folder = copytree(family("qwen3.5-vision"), tmp_path / "text")
    vision.rewrite_tensors(folder, lambda tensors: {key: each for key, each in tensors.items() if "visual" not in key})
    with Deployment(folder, tmp_path) as cluster:
        cluster.serve()
        assert_error(reply := cluster.post(vision.question()), 400, None)
        assert "takes only text" in reply.text
        assert cluster.choices(media.asking("Hello"), max_tokens=2)[1]["completion_tokens"] == 2
        cluster.wait_until_clean()
