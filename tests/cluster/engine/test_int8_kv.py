"""`--kv-cache-dtype int8`, on real processes."""

import os
import signal

import pytest

from baton_common.settings import CpuIsa, KvCacheDtype
from tests.support.deployment import PATIENCE_S, Answer, eventually
from tests.support.engines import Probe
from tests.support.models import random_prompt

INT8 = "--kv-cache-dtype=int8"
BYTES_PER_TOKEN = 3 * 2 * 2 * (24 + 2)  # layers, keys and values, heads, and features with their scale


@pytest.mark.slow
def test_handoff_cache_and_failover_give_the_answer_of_one_engine(deployment, tiny_model, cache_dir):
    deployment.master()
    deployment.node("prefill", INT8)
    for page_size in (32, 7):
        deployment.node("decode", INT8, f"--page-size={page_size}", unhurried=True)
    prompt, probe = (
        random_prompt(150),
        Probe(tiny_model, cache_dir, kv_cache_dtype=KvCacheDtype.INT8, cpu_isa=CpuIsa.AUTO),
    )
    ((token_ids, _),) = probe.generate([prompt], 200)
    deployment.wait_for_nodes(3)
    stranger, sampling = deployment.node("decode"), {"seed": 0, "temperature": 1, "cache_salt": "shared"}

    assert deployment.complete(prompt, max_tokens=20, **sampling).token_ids == token_ids[150:170]
    deployment.wait_until_clean()
    assert deployment.metric("kv_transfer_bytes_total") == 150 * BYTES_PER_TOKEN

    chunks = deployment.chunks(prompt, max_tokens=200, **sampling)
    received = [next(chunks) for _ in range(3)]
    (busy,) = eventually(lambda: [node for node in deployment.nodes("decode") if node["running"]])
    os.kill(busy["pid"], signal.SIGKILL)
    answer = Answer.of_chunks([*received, *chunks])
    assert answer.token_ids == token_ids[150:]
    assert answer.usage["prompt_tokens_details"]["cached_tokens"] >= 128

    assert stranger.wait(PATIENCE_S) != 0
    assert "give it the other nodes' --kv-cache-dtype" in stranger.log
