"""An engine that launches each step before the last one's tokens are known. On a CPU that gains nothing, but works."""

import random
from dataclasses import replace

import pytest

from baton_common.protocol.messages import Attempt, GenerateCommand
from baton_common.protocol.sampling_params import SamplingParams
from baton_common.settings import SpeculativeMethod
from model_engine.scheduling.sequence import Sequence
from tests.support.engines import Probe
from tests.support.families import SHORT_CONTEXT
from tests.support.models import random_prompt


def answers(engine, seed):
    """Requests come and go at random, end at stop tokens or by length, and do not all fit the pool."""
    chance, scheduler, sequences, steps_ahead = random.Random(seed), engine.scheduler, [], 0
    results, aborted = {}, set()
    while len(sequences) < 12 or scheduler.sequences or engine.in_flight:
        if len(sequences) < 12 and chance.random() < 0.1:
            number, own = len(sequences), random.Random(f"{seed} {len(sequences)}")
            prompt = random_prompt(own.choice([1, 30, SHORT_CONTEXT - 9]), number)
            sampling = SamplingParams(seed=number, presence_penalty=number == 5, top_logprobs=own.choice([None, 2]))
            request = GenerateCommand(Attempt("", number, 0), tuple(prompt), len(prompt) + own.randint(1, 40), sampling)
            sequences.append(Sequence.of(replace(request, stop_ids=frozenset(own.sample(range(256), 8)))))
            scheduler.add(sequences[-1])
        if scheduler.sequences and chance.random() < 0.01:
            aborted.add(attempt := chance.choice(list(scheduler.sequences)))
            scheduler.remove(attempt)
        for result in output.results if (output := engine.step(lambda: 0.0)) else ():
            results.setdefault(result.attempt, []).append((result.position, result.token_id, result.logprobs))
        steps_ahead += len(engine.in_flight)
    assert not scheduler.blocks.pages.held
    return {attempt: tokens for attempt, tokens in results.items() if attempt not in aborted}, steps_ahead


@pytest.mark.parametrize("name", ["mistral", "phi3"])
def test_running_ahead_changes_no_token_and_no_logprob(name, family, cache_dir):
    plain = Probe(family(name), cache_dir, kv_tokens=400, page_size=4, speculative=SpeculativeMethod.NONE).engine
    ahead = replace(plain, runs_ahead=True)
    for seed in range(3):
        (expected, _), (found, steps_ahead) = answers(plain, seed), answers(ahead, seed)
        assert steps_ahead > 20
        assert len(both := expected.keys() & found.keys()) > 5
        assert [found[attempt] for attempt in both] == [expected[attempt] for attempt in both]


def test_an_answer_that_repeats_itself_waits_for_drafts_instead(scripted_model, cache_dir):
    engine = replace(Probe(scripted_model, cache_dir).engine, runs_ahead=True)
    engine.step_times.costs = engine.step_times.costs._replace(step_s=1.0)
    engine.scheduler.add(Sequence.of(GenerateCommand(Attempt("", 0, 0), (ord("!"),), 100, SamplingParams(0))))
    steps = [(bool(engine.in_flight), len(output.results)) for output in iter(engine.step, None)]
    assert steps[:10] == [(True, 1)] * 10
    assert max(tokens for _, tokens in steps) > 10


def test_a_sliding_window_that_a_whole_chunk_has_filled_waits_for_its_next_page(family, cache_dir):
    def answer(engine):
        request = GenerateCommand(Attempt("", 0, 0), tuple(random_prompt(96)), 100, SamplingParams(top_logprobs=0))
        engine.scheduler.add(Sequence.of(request))
        return [result for output in iter(engine.step, None) for result in output.results]

    plain = Probe(family("mistral"), cache_dir, page_size=4, chunk_tokens=32, no_prefix_cache=True).engine
    assert answer(replace(plain, runs_ahead=True, speculator=None)) == answer(plain)
