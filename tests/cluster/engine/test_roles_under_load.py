"""Real nodes leave their roles when the load calls for it, and no token changes."""

import pytest

from tests.support.deployment import eventually
from tests.support.models import random_prompt

pytestmark = pytest.mark.slow


def test_a_long_prompt_is_divided_between_a_slow_node_and_one_that_joins(deployment, unified):
    deployment.master("--local-prefill=auto")
    for role in ("prefill", "decode"):
        deployment.node(role, "--chunk-tokens=2", unhurried=True)
    deployment.wait_for_nodes(2)
    prompt, options = random_prompt(4000), {"max_tokens": 20, "temperature": 1.5}
    answer = deployment.submit(prompt, **options)
    eventually(lambda: deployment.metric("tokens_computed_total") > 200)

    deployment.node("prefill")
    assert answer.result() == unified.complete(prompt, **options)
    deployment.wait_until_clean()
    computed = sorted(node["tokens_computed"] for node in deployment.nodes("prefill"))
    assert computed[0] > 200
    assert sum(computed) < 4000 + 150, "the second went on from the first's KV"
    assert deployment.metric("kv_copy_bytes_total", purpose="pull") > 0


def test_a_burst_of_prompts_is_shared_with_the_decode_node(deployment, unified):
    deployment.master("--local-prefill=auto", "--ttft-slo=2")
    for role in ("prefill", "decode"):
        deployment.node(role, "--chunk-tokens=16", unhurried=True)
    deployment.wait_for_nodes(2)
    prompts, options = [random_prompt(400 + number) for number in range(13)], {"max_tokens": 30, "temperature": 1.5}
    deployment.complete(prompts.pop(), **options)  # from which the nodes learn their speed

    answers = [deployment.submit(prompt, **options) for prompt in prompts]
    assert [each.result() for each in answers] == [unified.complete(prompt, **options) for prompt in prompts]
    assert 2 < deployment.metric("local_prefills_total") < 12
    deployment.wait_until_clean()
