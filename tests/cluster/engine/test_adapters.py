import numpy as np
import pytest
import torch

from tests.support.adapters import save_adapter
from tests.support.deployment import assert_error, eventually
from tests.support.equivalence import expected_logprobs, scored_answer
from tests.support.families import load_oracle
from tests.support.models import random_prompt
from tests.support.streams import Stream

PROMPT = random_prompt(100)


@pytest.mark.slow
def test_an_adapter_is_chosen_by_model_keeps_its_own_cache_and_survives_a_failover(deployment, tmp_path):
    base = str(deployment.model)
    oracles = {base: load_oracle(base), **{name: save_adapter(base, tmp_path / name, ord(name)) for name in "ab"}}
    flags = [f"--lora-modules={name}={tmp_path / name}" for name in "ab"]
    deployment.master(*flags)
    deployment.node("prefill", "--cpu-isa=baseline", *flags, unhurried=True)
    decode = deployment.node("decode", "--cpu-isa=baseline", *reversed(flags), unhurried=True)
    stranger = deployment.node("decode", flags[0])
    deployment.wait_for_nodes(2)
    listed = {model.id: getattr(model, "parent", None) for model in deployment.openai.models.list()}
    assert listed == {base: None, "a": base, "b": base}
    assert_error(deployment.post(PROMPT, model="c"), 404, "model")

    for cached_tokens in (0, 96):
        for name, oracle in oracles.items():
            token_ids, logprobs, usage = scored_answer(deployment, PROMPT, model=name, cache_salt="")
            expected = expected_logprobs(oracle, {"input_ids": torch.tensor([PROMPT])}, token_ids)
            np.testing.assert_allclose(logprobs, expected[range(len(token_ids)), token_ids], atol=0.05)
            assert usage["prompt_tokens_details"]["cached_tokens"] == cached_tokens
    assert deployment.metric("kv_transfers_total") == 6

    with Stream(deployment, PROMPT, model="b") as stream:
        eventually(lambda: len(stream) > 5)
        decode.kill()
        eventually(lambda: deployment.metric("failovers_total") == 1)
        stream.goes_on()
        stream.assert_same_as_on(deployment)
    eventually(lambda: "mismatch in adapters; give it the master's --lora-modules" in stranger.log)
