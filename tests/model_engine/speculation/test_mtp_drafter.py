from dataclasses import replace

import numpy as np
import pytest

from baton_common.errors import SetupError
from baton_common.protocol.messages import Attempt, GenerateCommand
from baton_common.protocol.sampling_params import SamplingParams
from baton_common.scheduling.step_costs import StepCosts
from baton_common.settings import KernelBackendName, SpeculativeMethod
from model_engine.scheduling.sequence import Sequence
from model_engine.speculation.hidden_states import KEPT_POSITIONS
from tests.support.engines import Probe
from tests.support.marks import slow_except
from tests.support.models import random_prompt
from tests.support.mtp_heads import ModelWithHead

LARGE, SMALL = StepCosts(0.05, 0.001, 0, 0.001), StepCosts(0.002, 0.00001, 0, 0.0001)


@pytest.fixture
def load(cache_dir, monkeypatch):
    """Steps are priced as a large model's and a small head's, whatever they take here."""
    monkeypatch.setattr("model_engine.speculation.draft_model.perf_counter", lambda: 0.0)
    monkeypatch.setattr("model_engine.scheduling.step_time_estimator.StepTimeEstimator.record", lambda *_: None)

    def load(folder, **settings):
        probe = Probe(folder, cache_dir, speculative=SpeculativeMethod.MTP, **settings)
        drafter = probe.engine.speculator._drafter
        probe.engine.step_times.costs, drafter._engine.step_times.costs, drafter._lookup = LARGE, SMALL, None
        return probe, drafter

    return load


def generate(probe, prompts, tokens):
    engine, results = probe.engine, []
    for seed, prompt in enumerate(prompts):
        sampling = SamplingParams(seed=seed, temperature=0.7, top_logprobs=1)
        command = GenerateCommand(Attempt("m", seed, 0), tuple(prompt), len(prompt) + tokens, sampling)
        engine.scheduler.add(Sequence.of(command))
    while output := engine.step(lambda: 0.0):
        results += output.results
    assert [each.held for each in engine.scheduler.blocks.allocators] == [0, 0]
    return sorted(results, key=lambda token: (token.attempt, token.position))


@pytest.mark.parametrize(
    "name", slow_except(["qwen3.5-text", "qwen3.5-moe", "deepseek-v3"], "qwen3.5-text", "deepseek-v3")
)
def test_the_head_follows_transformers_from_the_first_position_that_the_node_has(name, load, family, tmp_path):
    oracle, errors, seen = ModelWithHead(family(name), tmp_path / "model"), [], set()
    probe, drafter = load(oracle.folder, kernels=KernelBackendName.REFERENCE)
    backend = drafter._engine.runner.stage.backend

    def compare(logits, specs, sample=backend.sample):
        (shadow,) = drafter._shadows.values()
        first, drafted = shadow.sequence.offset, shadow.sequence.token_ids[shadow.known :]
        if len(drafted) < 3 and specs[0].position == len(shadow.target.token_ids) + len(drafted):
            errors.append(np.abs(logits[0].numpy() - oracle.head_logits(shadow.target.token_ids, first, drafted)).max())
            seen.add((first, len(drafted)))
        return sample(logits, specs)

    backend.sample = compare
    for prompt in (random_prompt(40), random_prompt(40), random_prompt(KEPT_POSITIONS + 20)):
        generate(probe, [prompt], 8)
    assert seen >= {(1, 0), (1, 1), (33, 0)}, "from the start, on a draft of its own, and after a cached page"
    assert max(seen)[0] >= 21
    assert np.quantile(errors, 0.9) < 0.02, "a router's near tie may fall the other way"


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3.5-text", {}),
        pytest.param("qwen3.5-text", {"kv_tokens": 416}, marks=pytest.mark.slow),
        pytest.param("qwen3.5-text", {"pp": 2}, marks=pytest.mark.slow),
        pytest.param("deepseek-v3", {"tp": 2}, marks=pytest.mark.slow),
    ],
    ids=["alone", "preempted", "stages", "ranks"],
)
def test_a_head_that_is_mostly_right_gives_most_tokens_and_changes_none(
    name, settings, load, family, cache_dir, tmp_path
):
    folder = ModelWithHead(family(name), tmp_path / "model", predictable=True).folder
    prompts = [random_prompt(300), random_prompt(5)]
    tokens = generate(load(folder, **settings)[0], prompts, 80)
    expected = generate(Probe(folder, cache_dir, speculative=SpeculativeMethod.NONE, **settings), prompts, 80)
    assert [replace(token, from_draft=False) for token in tokens] == expected
    for own in (tokens[:80], tokens[80:]):
        assert sum(token.from_draft for token in own) > 40


@pytest.mark.parametrize("name", ["llama3", "qwen3.5-text"])
def test_a_checkpoint_without_a_head_says_so_and_runs(name, family, cache_dir, caplog):
    probe = Probe(family(name), cache_dir, speculative=SpeculativeMethod.MTP)
    assert "has no MTP head" in caplog.text
    assert len(generate(probe, [[1, 2]], 3)) == 3


def test_a_head_and_a_draft_model_together_are_refused(tiny_model, cache_dir):
    with pytest.raises(SetupError, match="not both"):
        Probe(tiny_model, cache_dir, speculative=SpeculativeMethod.MTP, speculative_model=str(tiny_model))
