from dataclasses import replace

import pytest
from transformers import LlamaForCausalLM

from baton_common.errors import SetupError
from baton_common.protocol.messages import Attempt, ChoiceTokens, GenerateCommand
from baton_common.protocol.sampling_params import SamplingParams
from baton_common.scheduling.step_costs import StepCosts
from baton_common.settings import SpeculativeMethod
from model_engine.scheduling.sequence import Sequence
from model_engine.speculation.speculator import StepYield
from tests.support.engines import Probe
from tests.support.models import byte_tokenizer, random_prompt, save, save_random_model

LARGE, SMALL = StepCosts(0.05, 0.001, 0, 0.001), StepCosts(0.002, 0.0001, 0, 0.0001)


def request(number=0, prompt_tokens=21, **options):
    options = {"sampling": SamplingParams(seed=number, temperature=0.7), **options}
    return GenerateCommand(Attempt("m", number, 0), tuple(random_prompt(prompt_tokens)), prompt_tokens + 60, **options)


@pytest.fixture
def run(cache_dir, monkeypatch):
    """Steps are priced as a large and a small model's, whatever they take here."""
    monkeypatch.setattr("model_engine.speculation.draft_model.perf_counter", lambda: 0.0)
    monkeypatch.setattr("model_engine.scheduling.step_time_estimator.StepTimeEstimator.record", lambda *_: None)

    def run(model, requests, draft=None, draft_costs=SMALL, **settings):
        """Returns the tokens, the share of them that drafts gave, and the draft model's steps."""
        settings = {
            "page_size": 4,
            "speculative": SpeculativeMethod.NONE,
            "speculative_model": draft and str(draft),
        } | settings
        engine, tokens, drafted = Probe(model, cache_dir, **settings).engine, [], []
        engine.step_times.costs = LARGE
        if draft:
            small = engine.speculator._drafter._engine
            small.step_times.costs, compute = draft_costs, small.runner.run
            small.runner.run = lambda chunks: drafted.append(len(chunks)) or compute(chunks)
        for each in requests:
            engine.scheduler.add(Sequence.of(each))
            while each is requests[0] and not tokens:  # so that the others can find its prefix
                tokens += engine.step().results
        while output := engine.step():
            tokens += output.results
        if draft:
            engine.speculator._drafter.draft({}, StepYield(LARGE, 1, 1))
            assert small.scheduler.blocks.pages.held == small.scheduler.blocks.slots.held == 0
        tokens.sort(key=lambda token: (token.attempt, token.choice, token.position))
        share = sum(token.from_draft for token in tokens) / len(tokens)
        return [replace(token, from_draft=False) for token in tokens], share, len(drafted)

    return run


@pytest.mark.parametrize(
    ("name", "requests", "settings"),
    [
        (None, [request(sampling=SamplingParams(temperature=0))], {}),
        (None, [request(sampling=SamplingParams(seed=3, temperature=1.5, top_p=0.9, top_logprobs=2))], {}),
        (None, [request(choices=(ChoiceTokens(0), ChoiceTokens(1), ChoiceTokens(2, (5, 6))))], {}),
        (None, [request(number, 30) for number in range(4)], {"kv_tokens": 220}),
        (None, [request(prompt_tokens=400)], {}),
        ("qwen3.5-text", [request(0), request(1, 30)], {"page_size": 16}),
        pytest.param("gemma3", [request(0, 300), request(1, 300)], {}, marks=pytest.mark.slow),
    ],
    ids=["greedy", "sampled", "choices", "preempted", "a long prompt", "recurrent", "a sliding window"],
)
def test_a_model_that_thinks_alike_gives_most_tokens_and_changes_none(
    name, requests, settings, run, tiny_model, family
):
    model = family(name) if name else tiny_model
    tokens, share, _ = run(model, requests, draft=model, **settings)  # as a draft it is quantized, and so not the same
    assert tokens == run(model, requests, **settings)[0]
    assert share > (0.25 if settings else 0.5), "a pool that is short of pages allows fewer"


def test_a_draft_model_that_is_wrong_or_slow_is_left_alone(run, tiny_model, tmp_path):
    requests, other = [replace(request(), max_length=400)], save_random_model(tmp_path, seed=5)
    tokens, _, steps = run(tiny_model, requests, other, StepCosts(0.015, 0.0001, 0, 0.0001))
    assert tokens == run(tiny_model, requests)[0]
    assert 0 < steps < len(tokens) / 2
    assert run(tiny_model, [request()], tiny_model, draft_costs=LARGE)[1:] == (0, 0)


def test_a_draft_model_with_a_shorter_context_drafts_as_far_as_it_can(run, tiny_model, tmp_path):
    model = LlamaForCausalLM.from_pretrained(tiny_model, max_position_embeddings=50)
    tokens, share, _ = run(tiny_model, [request()], save(model, tmp_path))
    assert (tokens, 0.2 < share < 0.5) == (run(tiny_model, [request()])[0], True)


def test_another_vocabulary_is_refused(run, tiny_model, tmp_path):
    tokenizer = byte_tokenizer({f"word{number}": 300 + number for number in range(20)})
    other = save(LlamaForCausalLM.from_pretrained(tiny_model), tmp_path, tokenizer)
    with pytest.raises(SetupError, match="--speculative-model needs the vocabulary of"):
        run(tiny_model, [], other)
