"""Real weights, through a prefill and a decode node."""

from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import Idefics3ImageProcessorPil, Idefics3Processor, PreTrainedTokenizerFast

from tests.support import media
from tests.support.deployment import Deployment
from tests.support.equivalence import expected_logprobs, near, scored_answer
from tests.support.families import load_oracle
from tests.support.real_models import GPT2, GRANITE_MOE, OLMO_2, PYTHIA, SMOLVLM, saved_tokenizer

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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "command", "prompt", "word"),
    [
        (GRANITE_MOE, "chat", "What is the capital of France?", "Paris"),
        (OLMO_2, "chat", "What is the capital of France?", "Paris"),
        (PYTHIA, "generate", "Monday, Tuesday, Wednesday,", "Thursday"),
    ],
)
def test_it_answers_sensibly_with_the_perplexity_of_transformers(name, command, prompt, word, cache_dir, tmp_path):
    token_ids = (
        saved_tokenizer(name).encode((Path(__file__).parents[3] / "docs/architecture.md").read_text()).ids[:1500]
    )
    with Deployment(name, tmp_path) as cluster:
        cluster.serve("--max-model-len=2048", "--local-prefill=never")
        flags = "--temperature=0", "--max-tokens=20"
        said = (
            cluster.command("chat", *flags, stdin=prompt)
            if command == "chat"
            else cluster.command("generate", *flags, prompt)
        )
        assert word in said.stdout, said
        (choice,), _ = cluster.choices(token_ids, echo=True, logprobs=0, max_tokens=0)
        assert "unused" not in cluster.processes[0].log
    with torch.no_grad():
        expected = load_oracle(name)(ids := torch.tensor([token_ids]), labels=ids).loss.exp().item()
    perplexity = np.exp(-np.mean(choice["logprobs"]["token_logprobs"][1:]))
    print(f"{name}: {perplexity:.3f} against {expected:.3f}. {said.stdout}")
    assert perplexity == pytest.approx(expected, rel=0.005)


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
