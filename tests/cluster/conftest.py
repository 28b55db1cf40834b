import threading

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.deployment import Deployment, eventually
from tests.support.models import save_reciting_model
from tests.support.recitals import RECITALS, TEMPLATE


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


@pytest.fixture(scope="session")
def reciting(cache_dir, tmp_path_factory):
    """A model that says `RECITALS`, under a template that knows no tools."""
    folder = tmp_path_factory.mktemp("reciting")
    model = save_reciting_model(folder / "model", RECITALS, ["<tool_call>", "</tool_call>", "<think>", "</think>"])
    (folder / "template.jinja").write_text(TEMPLATE + "\r\n", "utf-8-sig")
    with Deployment(model, folder) as deployment:
        yield deployment.serve(f"--chat-template={folder / 'template.jinja'}")
        deployment.wait_until_clean()
