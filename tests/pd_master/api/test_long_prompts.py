"""A prompt that cannot fit costs little, and a small request never waits behind large ones."""

import asyncio
import threading

import pytest

from baton_common.checkpoint import Checkpoint
from baton_common.settings import MasterSettings, ModelSettings
from pd_master.api.bodies import in_thread
from pd_master.api.dialects.chat import ChatRequest
from pd_master.api.dialects.completions import CompletionRequest
from pd_master.api.dialects.lightllm import LightLlmRequest
from pd_master.api.dialects.llm_generate import LlmGenerateRequest
from pd_master.api.dialects.responses_request import ResponsesRequest
from pd_master.cluster.registry import NodeRegistry
from pd_master.errors import RequestError
from pd_master.serving.input_processor import InputProcessor

LETTERS = "a" * 1_000_000


class CountingBackend:
    def __init__(self, backend):
        self._backend = backend
        self.characters = 0

    def encode_batch_fast(self, texts, **options):
        self.characters += sum(map(len, texts))
        return self._backend.encode_batch_fast(texts, **options)


@pytest.mark.parametrize(
    ("schema", "body"),
    [
        (CompletionRequest, {"prompt": LETTERS}),
        (ChatRequest, {"messages": [{"role": "user", "content": LETTERS}]}),
        (ResponsesRequest, {"input": LETTERS}),
        (LightLlmRequest, {"inputs": LETTERS}),
        (LlmGenerateRequest, {"prompt": LETTERS}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_prompt_that_cannot_fit_is_refused_from_its_beginning(schema, body, tiny_model):
    checkpoint = Checkpoint(ModelSettings(str(tiny_model), max_model_len=1000))
    registry = NodeRegistry(checkpoint.config_digest, checkpoint.tokenizer_digest)
    processor = InputProcessor(checkpoint, MasterSettings(), registry, {})
    processor.tokenizer.backend = backend = CountingBackend(processor.tokenizer.backend)
    with pytest.raises(RequestError) as caught:
        schema.model_validate(body).to_request(processor)
    assert caught.value.code == "context_length_exceeded"
    assert 1000 < backend.characters < 10_000


async def test_however_many_larger_bodies_are_being_read_a_smaller_one_is_too():
    released, stuck = threading.Event(), []
    try:
        for larger, smaller in ((5_000_000, 500_000), (1_000_000, 100)):
            stuck += [asyncio.create_task(in_thread(larger, released.wait)) for _ in range(100)]
            await asyncio.sleep(0)
            assert await asyncio.wait_for(in_thread(smaller, str.upper, "hello"), 60) == "HELLO"
    finally:
        released.set()
        await asyncio.gather(*stuck)
