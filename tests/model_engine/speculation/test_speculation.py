import random
from dataclasses import replace
from itertools import islice

import pytest

from baton_common import grammars
from baton_common.checkpoint import Checkpoint
from baton_common.protocol.messages import Attempt, ChoiceTokens, GenerateCommand, SchedulingParams
from baton_common.protocol.sampling_params import SamplingParams
from baton_common.scheduling.slo import SloLimits
from baton_common.scheduling.step_costs import StepCosts
from baton_common.settings import ModelSettings
from model_engine.scheduling.sequence import Sequence
from model_engine.speculation.prompt_lookup import PromptLookup
from model_engine.speculation.speculator import DraftToken, Speculator
from tests.support.engines import Probe
from tests.support.models import VOCAB_SIZE, random_prompt

BOUND_BY_MEMORY = StepCosts(step_s=0.02, stream_s=0.0005)
PROMPT = tuple(random_prompt(21))


class Seer:
    """A drafter that knows the answers, and gets every seventh token wrong."""

    def __init__(self, tokens, chance=1.0):
        self._ids = {(token.attempt, token.choice, token.position): token.token_id for token in tokens}
        self._chance = chance

    def draft(self, rooms, step):
        return {sequence: list(self._drafts(sequence)) for sequence in rooms}

    def _drafts(self, sequence):
        for position in range(len(sequence.token_ids), len(sequence.token_ids) + 20):
            token_id = self._ids.get((sequence.attempt, sequence.choice, position), 0)
            yield DraftToken((token_id + (position % 7 == 0)) % VOCAB_SIZE, self._chance)


def generate(number=0, tokens=60, **options):
    return GenerateCommand(
        Attempt("m", number, 0), PROMPT, len(PROMPT) + tokens, **{"sampling": SamplingParams(seed=1), **options}
    )


@pytest.fixture
def run(tiny_model, cache_dir):
    checkpoint = Checkpoint(ModelSettings(str(tiny_model)))
    vocabulary = grammars.grammar_vocabulary(checkpoint, checkpoint.load_tokenizer())

    def run(requests, drafter=None, costs=BOUND_BY_MEMORY, model=tiny_model, **settings):
        """The tokens in the order of their logs, and each step's plan."""
        engine = Probe(model, cache_dir, **{"page_size": 4, **settings}).engine
        scheduler, tokens, plans = engine.scheduler, [], []
        for each in requests:
            grammar = each.sampling.grammar
            scheduler.add(Sequence.of(each, grammar and grammars.compile_grammar(grammar, vocabulary)))
        while plan := scheduler.schedule(costs=costs):
            plans.append(Speculator(drafter, scheduler).extend(plan, costs) if drafter else plan)
            scheduler.commit(plans[-1], results := engine.runner.run(plans[-1]))
            tokens += results
        assert scheduler.blocks.pages.held == scheduler.blocks.slots.held == 0
        run.scheduler = scheduler
        return sorted(tokens, key=lambda token: (token.attempt, token.choice, token.position)), plans

    return run


def assert_only_sooner(tokens, expected):
    assert [replace(token, from_draft=False) for token in tokens] == expected
    assert any(token.from_draft for token in tokens)


@pytest.mark.parametrize(
    "options",
    [
        {"sampling": SamplingParams(temperature=0)},
        {"sampling": SamplingParams(seed=3, top_p=0.9, top_logprobs=2)},
        {"sampling": SamplingParams(seed=3, frequency_penalty=1, repetition_penalty=1.3)},
        {"sampling": SamplingParams(seed=3, grammar="start: /([a-f][0-9]{2},)+/")},
        {"sampling": SamplingParams(seed=3, min_tokens=30), "stop_ids": frozenset(range(0, 256, 3))},
        {"choices": (ChoiceTokens(0), ChoiceTokens(1), ChoiceTokens(2, (5, 6)))},
    ],
    ids=["greedy", "scored", "penalties", "grammar", "stops", "choices"],
)
def test_drafts_change_no_token_and_no_logprob(options, run):
    expected, plain_steps = run([generate(**options)])
    tokens, steps = run([generate(**options)], Seer(expected))
    assert_only_sooner(tokens, expected)
    assert len(steps) < len(plain_steps) / 3


def test_drafts_in_a_crowded_pool_leave_no_wrong_state_in_the_cache(run):
    requests = [generate(number, sampling=SamplingParams(seed=number % 3)) for number in range(6)]
    expected, _ = run(requests)
    tokens, steps = run(requests, Seer(expected), kv_tokens=160)
    assert_only_sooner(tokens, expected)
    assert any(chunk.stop - chunk.start > 1 and chunk.stop > len(PROMPT) for plan in steps for chunk in plan), (
        "preempted"
    )


@pytest.mark.parametrize(
    "settings", [{}, {"kv_tokens": 160}, {"max_num_seqs": 4}], ids=["room", "few pages", "few slots"]
)
def test_a_recurrent_state_is_rolled_back_after_a_wrong_draft(settings, run, family):
    settings = {"model": family("qwen3.5-text"), "page_size": 16, **settings}
    requests = [generate(number, sampling=SamplingParams(seed=number, top_logprobs=1)) for number in range(3)]
    expected, plain_steps = run(requests, **settings)
    tokens, steps = run(requests, Seer(expected), **settings)
    assert_only_sooner(tokens, expected)
    assert any(chunk.is_rerun and chunk.draft for plan in steps for chunk in plan)
    assert len(steps) < 0.7 * len(plain_steps)


def test_a_recurrent_prompts_last_token_gets_no_draft_while_a_stage_still_computes_the_chunk_before(
    run, family, cache_dir
):
    request = replace(generate(), prompt=PROMPT[:17])
    settings = {"page_size": 32, "chunk_tokens": 16}
    expected, _ = run([request], model=family("qwen3.5-text"), **settings)
    engine, tokens = Probe(family("qwen3.5-text"), cache_dir, pp=2, **settings).engine, []
    engine = replace(engine, speculator=Speculator(Seer(expected), engine.scheduler))
    engine.step_times.costs = BOUND_BY_MEMORY
    engine.scheduler.add(Sequence.of(request))
    while output := engine.step(lambda: 0.0):
        tokens += output.results
    assert_only_sooner(tokens, expected)


def test_drafts_leave_a_recurrent_answer_in_the_prefix_cache(run, family):
    settings = {"model": family("qwen3.5-text"), "page_size": 16}
    expected, _ = run([generate(tokens=50)], **settings)
    run([generate(tokens=50)], Seer(expected), **settings)
    assert run.scheduler.prefix_cache.cached_tokens(log_of([*PROMPT, *(each.token_id for each in expected)])) == 64


def test_a_prompt_that_is_prefilled_a_token_at_a_time_gets_no_drafts(run):
    expected, _ = run([generate()])
    assert_only_sooner(run([generate()], Seer(expected), chunk_tokens=1)[0], expected)


def drafted_counts(plans):
    return [sum(len(chunk.draft) for chunk in plan) for plan in plans]


def test_nothing_is_drafted_counts_where_it_would_not_pay(run):
    expected, _ = run(requests := [generate(number) for number in range(30)])
    assert max(drafted_counts(run(requests[:1], Seer(expected, chance=0.3))[1])) > 0
    assert max(drafted_counts(run(requests[:1], Seer(expected, chance=0.01))[1])) == 0
    assert (
        max(drafted_counts(run(requests[:1], Seer(expected, chance=0.3), StepCosts(step_s=0.001, stream_s=0.02))[1]))
        == 0
    )
    crowded = [plan for plan in run(requests, Seer(expected, chance=0.3))[1] if len(plan) == len(requests)]
    assert max(drafted_counts(crowded)) == 0


def test_drafts_keep_a_step_within_the_itl_slo(run):
    limits = SloLimits(itl_s=0.035)
    _, plans = run(
        [generate(scheduling=SchedulingParams(limits))], Seer([]), costs := StepCosts(step_s=0.01, stream_s=0.003)
    )
    assert max(drafted_counts(plans)) == (limits.step_s() - costs.step_s) // costs.stream_s - 1


def test_drafts_are_not_held_to_an_itl_slo_that_no_step_can_meet(run):
    request = generate(scheduling=SchedulingParams(SloLimits(itl_s=0.01)))
    assert max(drafted_counts(run([request], Seer([]))[1])) == 15


def lookup(drafter, sequence, count=4):
    return list(islice(drafter.draft({sequence: count}, None)[sequence], count))


def log_of(token_ids):
    return Sequence.of(replace(generate(), prompt=tuple(token_ids)))


@pytest.mark.parametrize(
    ("log", "draft_tokens"),
    [
        ([1], []),
        ([1, 2, 3], []),
        ([1, 2, 3, 4, 5, 9, 2, 8, 8, 8, 1, 2], [3, 4, 5, 9]),
        ([2, 3, 9, 2, 4, 5, 6, 7, 2], [4, 5, 6, 7]),
        ([7, 1, 2, 1, 2], [1, 2, 1, 2]),
        ([0xD800, 260_000, 0, 0xD800], [260_000, 0, 0xD800, 260_000]),
    ],
    ids=["one token", "no match", "the longest match", "the latest match", "a loop", "ids that are no characters"],
)
def test_prompt_lookup_follows_a_match(log, draft_tokens):
    assert [drafted.token_id for drafted in lookup(PromptLookup(), log_of(log))] == draft_tokens


def test_prompt_lookup_loses_faith_when_it_is_wrong_and_regains_it_when_the_log_copies():
    chance, drafter = random.Random(0), PromptLookup()
    sequence = log_of([*chance.choices(range(50), k=300), *range(50)])

    def chances_after(token_ids):
        for token_id in token_ids:
            sequence.token_ids.append(token_id)
            yield lookup(drafter, sequence)[0].chance

    first, *later = chances_after(chance.choices(range(50), k=200))
    assert sorted(later[-21:])[10] < first / 2
    assert list(chances_after(sequence.token_ids[:20]))[-1] > 0.9
