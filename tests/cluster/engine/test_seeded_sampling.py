"""What sampling fields do to the tokens, against a forward pass of `transformers`."""

import numpy as np
import pytest

from tests.support.equivalence import near
from tests.support.models import EOS, random_prompt


@pytest.mark.parametrize("temperature", [1, 0.7])
def test_seeded_samples_follow_the_softmax(temperature, pair, tiny_logits):
    prompt = random_prompt(9)
    choices = [
        c
        for seed in range(48)
        for c in pair.choices(prompt, n=128, seed=seed, max_tokens=1, temperature=temperature)[0]
    ]
    counts = np.bincount([choice["token_ids"][0] for choice in choices], minlength=258)
    weights = np.exp(tiny_logits([*prompt, 0])[-1] / temperature)
    expected = len(choices) * weights / weights.sum()

    common = expected >= 5
    counts, expected = (np.append(values[common], values[~common].sum()) for values in (counts, expected))
    chi_squared, freedom = np.sum((counts - expected) ** 2 / expected), len(counts) - 1
    assert freedom > 50
    assert abs(chi_squared - freedom) < 3.5 * np.sqrt(2 * freedom)


@pytest.mark.parametrize("stream", [True, False])
def test_min_tokens_holds_back_a_forced_eos_and_prefill_still_samples_only_once(stream, pair, unified):
    options = {"min_tokens": 5, "max_completion_tokens": 20, "logit_bias": {EOS: 100}, "ignore_eos": False}
    before = pair.metric("tokens_computed_total", role="prefill")
    answer = pair.complete([1, 2, 3], **options, stream=stream)
    assert (len(answer.token_ids), answer.token_ids.index(EOS), answer.finish_reason) == (6, 5, "stop")
    assert answer == unified.complete([1, 2, 3], **options)
    assert pair.metric("tokens_computed_total", role="prefill") == before + 3


def test_greedy_samples_follow_each_penalty_and_bias(pair, tiny_logits):
    prompt, bias = random_prompt(30), {5: 2.5, 9: -3.0}
    options = {"repetition_penalty": 1.3, "presence_penalty": -1.5, "frequency_penalty": 0.4}
    answer = pair.complete(prompt, temperature=0, max_tokens=60, logit_bias=bias, **options).token_ids
    assert len(set(answer)) < len(answer), "the counts should matter"

    for at, logits in enumerate(tiny_logits(prompt + answer)[len(prompt) - 1 :]):
        for token_id, amount in bias.items():
            logits[token_id] += amount
        for token_id in set(prompt + answer[:at]):
            logits[token_id] *= 1 / 1.3 if logits[token_id] > 0 else 1.3
        for token_id in set(answer[:at]):
            logits[token_id] -= -1.5 + 0.4 * answer[:at].count(token_id)
        assert max(logits) - logits[answer[at]] < near(0.02)
