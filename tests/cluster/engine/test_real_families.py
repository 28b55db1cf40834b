"""Real weights of GPT-2 and SmolVLM, through a prefill and a decode node."""

import numpy as np
import pytest
import torch
from transformers import Idefics3ImageProcessorPil, Idefics3Processor, PreTrainedTokenizerFast

from tests.support import media
from tests.support.deployment import Deployment
from tests.support.equivalence import expected_logprobs, near, scored_answer
from tests.support.families import load_oracle
from tests.support.real_models import GPT2, SMOLVLM, saved_tokenizer

QUESTION = "What is the colour and the shape in this picture?"
GREEDY = {"temperature": 0, "ignore_eos": False, "max_tokens": 16}


def assert_greedy_as(oracle, inputs, token_ids, logprobs):
    expected = expected_logprobs(oracle, inputs, token_ids)
    np.testing.assert_allclose(logprobs, expected[range(len(token_ids)), token_ids], atol=near(0.05))
    np.testing.assert_allclose(logprobs, expected.max(axis=1), atol=near(0.05))


@pytest.mark.slow
def test_gpt2_follows_transformers(cache_dir, tmp_path):
    prompt = saved_tokenizer(GPT2).encode("The quick brown fox jumps over the lazy dog. " * 20 + "Then").ids
    with Deployment(GPT2, tmp_path) as cluster:
        token_ids, logprobs, _ = scored_answer(cluster.serve(), prompt, **GREEDY)
        assert "unused" not in cluster.processes[0].log
    assert_greedy_as(load_oracle(GPT2), {"input_ids": torch.tensor([prompt])}, token_ids, logprobs)


@pytest.fixture(scope="module")
def cluster(cache_dir, tmp_path_factory):
    with Deployment(SMOLVLM, tmp_path_factory.mktemp("smolvlm")) as deployment:
        yield deployment.serve("--video-frames=4")


def says(cluster, *parts):
    reply = cluster.openai.chat.completions.create(
        model=SMOLVLM, messages=media.asking(*parts), temperature=0, max_tokens=30
    )
    return reply.choices[0].message.content.lower()


@pytest.mark.slow
def test_smolvlm_tells_two_pictures_apart_with_the_same_words(cluster):
    pictures = [
        media.drawing(shape, colour, (256, 256)) for shape, colour in (("ellipse", "red"), ("rectangle", "blue"))
    ]
    circle, square = (says(cluster, media.image_part(picture, detail="low"), QUESTION) for picture in pictures)
    assert ("red" in circle, "blue" in circle) == (True, False), circle
    assert ("red" in square, "blue" in square) == (False, True), square


@pytest.mark.slow
def test_smolvlm_follows_transformers_on_a_picture_in_tiles(cluster):
    tokenizer, picture = PreTrainedTokenizerFast.from_pretrained(SMOLVLM), media.drawing("ellipse", "green", (700, 300))
    processor = Idefics3Processor(
        Idefics3ImageProcessorPil.from_pretrained(SMOLVLM), tokenizer, 64, tokenizer.chat_template
    )
    text = processor.apply_chat_template(media.asking({"type": "image"}, QUESTION), add_generation_prompt=True)
    inputs = dict(processor(text=text, images=[picture], return_tensors="pt"))
    token_ids, logprobs, usage = scored_answer(cluster, media.asking(media.image_part(picture), QUESTION), **GREEDY)
    assert usage["prompt_tokens"] == inputs["input_ids"].shape[1] > 9 * 64
    assert "green" in tokenizer.decode(token_ids).lower()
    assert_greedy_as(load_oracle(SMOLVLM), inputs, token_ids, logprobs)


@pytest.mark.slow
@pytest.mark.parametrize("colour", ["red", "green"])
def test_smolvlm_answers_about_a_clip(colour, cluster):
    film = media.film([media.drawing("ellipse", colour, (320, 320), shift) for shift in range(-80, 80, 4)])
    assert colour in says(cluster, media.video_part(film), "What colour is the ball in this video?")
