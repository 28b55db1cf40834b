import threading

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.deployment import eventually


@pytest.fixture(scope="session")
def tiny_logits(tiny_model):
    """For each token of a log but the first, the logits that `transformers` has in its place."""
    model = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)
    return lambda token_ids: model(torch.tensor([token_ids])).logits[0, :-1].detach().numpy()


@pytest.fixture
def neighbour(pair):
    """A stream that runs throughout the test, and must be none the worse for it."""
    before = pair.metrics()

    def tokens_sent():
        return pair.metric("inter_token_latency_seconds_count")

    def listen():
        """One stream after another, should the test outlast any."""
        while not done.is_set():
            for chunk in pair.chunks("Hello", max_tokens=2000):
                assert "error" not in chunk

    done = threading.Event()
    listener = pair.background.submit(listen)
    try:
        eventually(lambda: tokens_sent() > before.sum("inter_token_latency_seconds_count"))
        yield
    finally:
        done.set()
    listener.result()
    assert pair.metric("failovers_total") == before.sum("failovers_total")
    pair.wait_until_clean()
