"""Pictures and video in the Qwen and Gemma families, from the master's preprocessing to the logits."""

import json
from dataclasses import replace
from functools import cache
from shutil import copytree

import numpy as np
import pytest
import torch

from baton_common.protocol.encoder_inputs import QWEN_MAX_TOKENS, write_frames
from baton_common.settings import KernelBackendName, Quantization
from model_engine.scheduling.encoder_cache import EncoderCache
from tests.support import media, vision
from tests.support.engines import Probe, assert_follows
from tests.support.equivalence import expected_logprobs
from tests.support.families import load_oracle
from tests.support.media_prompts import answers, tokenized

TOLERANCE = 0.02


def some_in_ci(*names):
    cases = (each if each in names else pytest.param(each, marks=pytest.mark.slow) for each in vision.NAMES)
    return pytest.mark.parametrize("name", list(cases))


@cache
def prompt_for(folder):
    return tokenized(folder, vision.question())


@cache
def oracle_for(folder):
    return load_oracle(folder), vision.oracle_inputs(folder)


def error(probe, folder, prompt=None):
    """The largest difference from `transformers` in any logprob of the answer."""
    ((token_ids, logits),) = answers(probe, [prompt or prompt_for(folder)], 3)
    return np.abs(
        torch.tensor(logits).log_softmax(-1).numpy() - expected_logprobs(*oracle_for(folder), token_ids)
    ).max()


def with_items(prompt, **changes):
    return prompt._replace(media_items=tuple(replace(item, **changes) for item in prompt.media_items))


@some_in_ci(*(name for name in vision.NAMES if "moe" not in name))
def test_logprobs_follow_transformers_and_would_not_with_a_wrong_option(name, family, cache_dir):
    folder = family(name)
    probe, prompt = Probe(folder, cache_dir, page_size=16, chunk_tokens=13), prompt_for(folder)
    expected_ids = oracle_for(folder)[1]["input_ids"][0].tolist()
    assert list(prompt.token_ids) == [vision.IMAGE if each == vision.VIDEO else each for each in expected_ids]
    assert error(probe, folder) < TOLERANCE

    if name != "gemma4-clipped":  # no multimodal RoPE, or causal attention within a picture
        assert error(probe, folder, with_items(prompt, columns=None, bidirectional=False)) > 3 * TOLERANCE
    if (width := probe.engine.encoder.frame_shape[1]) > 72:  # no DeepStack, or no picture in the per-layer embeddings
        encode = probe.engine.encoder
        probe.engine = replace(probe.engine, encoder=lambda data: encode(data)[:, :72] @ np.eye(72, width, dtype="f"))
        assert error(probe, folder) > 3 * TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("name", vision.NAMES)
def test_the_reference_kernels_follow_transformers(name, family, cache_dir):
    assert error(Probe(family(name), cache_dir, kernels=KernelBackendName.REFERENCE), family(name)) < TOLERANCE


@some_in_ci("qwen3-vl")
def test_every_rank_places_and_masks_the_pictures_alike(name, family, cache_dir):
    assert error(Probe(family(name), cache_dir, tp=2, pp=2, page_size=4, chunk_tokens=5), family(name)) < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in vision.NAMES if "moe" not in name])  # rounding picks other experts
def test_a_quantized_tower_stays_near(name, family, cache_dir):
    assert TOLERANCE / 4 < error(Probe(family(name), cache_dir, quantization=Quantization.INT8), family(name)) < 0.5


@some_in_ci("qwen3-vl", "gemma3-vision")
def test_chunks_neighbours_preemption_and_a_hit_inside_a_picture_change_no_bit(name, family, cache_dir):
    def logits(probe, prompts, **options):
        return [each.tobytes() for _, each in answers(probe, prompts, 40, **options)]

    folder = family(name)
    prompts = [prompt_for(folder), tokenized(folder, media.asking(media.image_part(vision.PICTURES[1]), "?"))]
    probe = Probe(folder, cache_dir, chunk_tokens=1, page_size=4)
    alone = [logits(probe, [prompt])[0] for prompt in prompts]
    assert logits(Probe(folder, cache_dir, page_size=48, chunk_tokens=900, threads=2), prompts) == alone
    room = sum(len(prompt.token_ids) for prompt in prompts) + 50
    crowded = Probe(folder, cache_dir, page_size=7, chunk_tokens=13, kv_tokens=room)
    assert logits(crowded, prompts) == alone
    assert crowded.engine.scheduler.preemptions

    # The second prompt ends with its picture, so what it takes from the cache ends inside that.
    cut = prompts[1]._replace(token_ids=prompts[1].token_ids[: prompts[1].media_items[0].end])
    cold = logits(probe, [cut], cache_salt="cut")
    computed = probe.engine.scheduler.tokens_computed
    assert logits(probe, [cut], cache_salt="cut") == cold
    assert probe.engine.scheduler.tokens_computed - computed <= 4 + 40


@pytest.mark.slow
@pytest.mark.parametrize(("name", "side", "tokens"), [("qwen3-vl", 8, QWEN_MAX_TOKENS), ("gemma4-vision", 12, 140)])
def test_an_encoder_takes_a_picture_that_is_one_long_line_of_tokens(name, side, tokens, family, cache_dir):
    strip = write_frames(media.noise(side * tokens, side).tobytes(), side, side * tokens, [1 / 255] * 3, [0] * 3)
    rows = Probe(family(name), cache_dir).engine.encoder(strip)
    assert len(rows) == tokens
    assert np.isfinite(rows).all()


@some_in_ci("qwen3-vl")
def test_a_checkpoint_without_its_towers_tensors_serves_text(name, family, cache_dir, tmp_path, caplog):
    folder = copytree(family(name), tmp_path / "text")
    vision.rewrite_tensors(folder, lambda tensors: {key: each for key, each in tensors.items() if "vis" not in key})
    probe = Probe(folder, cache_dir)
    assert probe.engine.encoder is None
    assert "takes no pictures" in caplog.text
    assert_follows(oracle_for(family(name))[0], probe)


def test_a_tower_that_baton_cannot_run_leaves_the_text_model(family, cache_dir, tmp_path, caplog):
    folder = copytree(family("gemma3-vision"), tmp_path / "odd")
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"]["hidden_act"] = "mish"
    (folder / "config.json").write_text(json.dumps(config))
    assert Probe(folder, cache_dir).engine.encoder is None
    assert "mish" in caplog.text


@pytest.mark.slow
def test_stacked_experts_may_also_be_stored_upright(family, cache_dir, tmp_path):
    folder = copytree(published := family("qwen3-vl-moe"), tmp_path / "upright")
    vision.rewrite_tensors(
        folder,
        lambda tensors: {key: each.mT.contiguous() if "experts" in key else each for key, each in tensors.items()},
    )
    assert error(Probe(folder, cache_dir), published) < TOLERANCE


def test_the_encoder_cache_does_not_grow_with_a_long_context():
    pool = EncoderCache((16, 4 * 4096), None, 262_144).pool
    assert pool.pages.total * pool.frames_per_page * 16 == 32_768
