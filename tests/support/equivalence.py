"""A question for each family, and what `transformers` makes of it."""

import numpy as np
import torch
from torch.nn.functional import pad

from baton_common.settings import CpuIsa
from model_engine.backends.cpu.isa import host_isas
from tests.support import media, vision
from tests.support.families import load_oracle, load_processor
from tests.support.models import random_prompt


def question_for(name, folder):
    """The prompt for Baton, and the inputs for `transformers`."""
    if name in vision.NAMES:
        return vision.question(), vision.oracle_inputs(folder)
    if not name.startswith(("smolvlm", "qwen2-audio")):
        return (prompt := random_prompt(150)), {"input_ids": torch.tensor([prompt])}
    if name == "qwen2-audio":
        sounds = [media.chirp(1.234), media.chirp(3, pitch=700)]
        parts, kind = [media.audio_part(media.wav(sound)) for sound in sounds], "audio"
        files = {"audio": [sound / np.float32(32768) for sound in sounds], "sampling_rate": 16000}
    else:
        pictures = [media.noise(301, 170), media.noise(20, 95, seed=1)]
        parts, kind, files = list(map(media.image_part, pictures)), "image", {"images": [pictures]}
    processor = load_processor(name, folder)
    text = processor.apply_chat_template(media.asking({"type": kind}, "and", {"type": kind}, "differ?"), tokenize=False)
    inputs = processor(text=text, **files, add_special_tokens=False, return_tensors="pt")
    return media.asking(parts[0], "and", parts[1], "differ?"), dict(inputs)


def expected_logprobs(oracle, inputs, answer_ids):
    """Of the whole vocabulary, in the place of each of the answer's tokens."""
    answer = torch.tensor([answer_ids[:-1]], dtype=torch.int64)
    kinds = {name: pad(inputs[name], (0, len(answer_ids) - 1)) for name in inputs if name.endswith("token_type_ids")}
    if kinds:  # see `vision.save_with_processor`
        answer[(answer == vision.IMAGE) | (answer == vision.VIDEO)] = 0
    token_ids = torch.cat([inputs["input_ids"], answer], dim=1)
    with torch.no_grad():
        logits = oracle(
            **inputs | kinds | {"input_ids": token_ids, "attention_mask": torch.ones_like(token_ids)}
        ).logits
    return logits[0, -len(answer_ids) :].log_softmax(-1).numpy()


def scored_answer(cluster, prompt, **options):
    """The answer's ids, their logprobs and the usage."""
    is_chat = isinstance(prompt[0], dict)
    (choice,), usage = cluster.choices(prompt, logprobs=True if is_chat else 0, **options)
    scores = choice["logprobs"]
    logprobs = [entry["logprob"] for entry in scores["content"]] if is_chat else scores["token_logprobs"]
    return choice["token_ids"], logprobs, usage


def near(in_float32):
    """A tolerance for a cluster with this host's default ISA, which may round activations to bfloat16."""
    return in_float32 * (5 if CpuIsa.AVX512_BF16 in host_isas() else 1)


def assert_cluster_follows_transformers(cluster, name, tolerance=None, **options):
    """Returns the prompt and its answer."""
    prompt, inputs = question_for(name, cluster.model)
    sent_bytes = cluster.metric("kv_transfer_bytes_total")
    token_ids, logprobs, usage = scored_answer(cluster, prompt, **options)
    assert cluster.metric("kv_transfer_bytes_total") > sent_bytes
    assert usage["prompt_tokens"] == inputs["input_ids"].shape[1]
    expected = expected_logprobs(load_oracle(cluster.model), inputs, token_ids)
    assert expected.std() > 0.5, "flat logits would hide a mistake"
    np.testing.assert_allclose(logprobs, expected[range(len(token_ids)), token_ids], atol=tolerance or near(0.05))
    return prompt, token_ids
