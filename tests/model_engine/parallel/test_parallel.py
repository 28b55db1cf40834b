import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton_common.errors import SetupError
from baton_common.protocol.messages import Attempt, GenerateCommand
from baton_common.protocol.sampling_params import SamplingParams
from baton_common.settings import KernelBackendName, Quantization, SpeculativeMethod
from model_engine.parallel.shard_layout import ShardLayout
from model_engine.scheduling.sequence import Sequence
from tests.support.engines import INT8_TOLERANCE, Probe, assert_follows
from tests.support.families import FAMILIES, load_oracle
from tests.support.gguf_files import Type, load_random_model, save_gguf
from tests.support.marks import slow_except
from tests.support.models import random_prompt

PROMPTS = [random_prompt(length) for length in (1, 2, 37, 70, 120)]


def bits(probe, prompts=PROMPTS, new_tokens=12, **options):
    return [logits.tobytes() for _, logits in probe.generate(prompts, new_tokens, **options)]


@given(st.integers(1, 8), st.integers(1, 8), st.data())
def test_each_query_head_is_on_one_rank_together_with_its_key(keys, group, data):
    tp = data.draw(st.integers(1, keys * group))
    shares = [ShardLayout(tp, 1, rank).heads(keys * group, keys) for rank in range(tp)]
    assert [head for share in shares for head in share.queries] == [*range(keys * group)]
    for queries, own_keys in shares:
        assert {head // group for head in queries} == {*own_keys}
        assert len(queries) % len(own_keys) == 0


def test_more_ranks_than_there_are_heads_or_layers_are_refused_with_the_numbers():
    with pytest.raises(SetupError, match="--tp is 16, but the model has only 15 attention heads"):
        ShardLayout(tp=16).heads(15, 5)
    with pytest.raises(SetupError, match="--pp is 4, but the model has only 3 layers"):
        ShardLayout(pp=4).layers(3)


@pytest.mark.parametrize("name", slow_except(FAMILIES, "llama3", "gpt2", "mixtral"))
def test_every_family_follows_transformers_on_two_stages_of_two_ranks(name, family, cache_dir):
    assert_follows(load_oracle(family(name)), Probe(family(name), cache_dir, tp=2, pp=2))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama2", {"tp": 5}),
        ("qwen3.5", {"tp": 3}),
        ("qwen3.5", {"tp": 2, "pp": 3, "kernels": KernelBackendName.REFERENCE}),
    ],
    ids=["more ranks than keys", "hybrid", "torch"],
)
def test_heads_need_not_divide_evenly(name, settings, family, cache_dir):
    assert_follows(load_oracle(family(name)), Probe(family(name), cache_dir, **settings))


@pytest.mark.parametrize(("name", "pp"), [("qwen2", 2), ("qwen3.5", 3), ("gpt2", 2)])
def test_a_pipeline_changes_no_bit_and_keeps_every_stage_busy(name, pp, family, cache_dir):
    alone, piped = (Probe(family(name), cache_dir, pp=count, chunk_tokens=13, page_size=8) for count in (1, pp))
    one_chunk_each = [[token_id] * 13 for token_id in range(pp)]
    for prompts in (PROMPTS, [random_prompt(100)], [[1], [2], [3]], one_chunk_each):
        assert bits(piped, prompts) == bits(alone, prompts)
        assert piped.most_in_flight == pp
    assert bits(piped, cache_salt="") == bits(piped, cache_salt="") == bits(alone)  # cold, then from the cache
    assert piped.engine.numerics == alone.engine.numerics


def test_a_pipeline_that_is_short_of_pages_or_speculates_gives_the_same_tokens(tiny_model, cache_dir):
    tight = Probe(tiny_model, cache_dir, pp=2, page_size=7, chunk_tokens=13, kv_tokens=200)
    assert bits(tight, new_tokens=40) == bits(alone := Probe(tiny_model, cache_dir), new_tokens=40)
    assert tight.engine.scheduler.preemptions > 0
    guessing, prompts = Probe(tiny_model, cache_dir, pp=2, speculative=SpeculativeMethod.NGRAM), [[*range(256)] * 2] * 3
    assert bits(guessing, prompts) == bits(alone, prompts)


def test_an_urgent_stream_that_moves_in_with_few_pages_pre_empts_none_in_flight(tiny_model, cache_dir):
    engine = Probe(tiny_model, cache_dir, pp=2, kv_tokens=256).engine
    scheduler = engine.scheduler
    *others, mover = (
        Sequence.of(GenerateCommand(Attempt("test", log, 0), (log,) * length, length + 20, SamplingParams()))
        for log, length in enumerate([40, 40, 140])
    )

    for sequence in others:
        scheduler.add(sequence)
    for _ in range(6):
        engine.step(lambda: 0.0)
    assert engine.in_flight
    mover.priority, mover.table, mover.computed = -1, scheduler.allocate(31, []), 30
    scheduler.add(mover)
    while scheduler.sequences:
        engine.step(lambda: 0.0)
    assert (scheduler.preemptions > 0, scheduler.blocks.pages.held) == (True, 0)


def test_within_one_tp_size_neighbours_chunks_and_stages_change_no_bit(family, cache_dir):
    one_by_one = Probe(family("qwen3.5"), cache_dir, tp=3, max_num_seqs=1, chunk_tokens=7)
    together = Probe(family("qwen3.5"), cache_dir, tp=3, pp=2, page_size=5)
    assert bits(together, new_tokens=4) == bits(one_by_one, new_tokens=4)
    assert together.engine.numerics == one_by_one.engine.numerics != Probe(family("qwen3.5"), cache_dir).engine.numerics


@pytest.mark.parametrize("tp", [2, 3], ids=["between groups", "within groups"])
def test_a_quantized_file_is_divided(tp, tmp_path, cache_dir):
    model = load_random_model(tmp_path / "original")
    assert_follows(
        model, Probe(save_gguf(model, tmp_path / "a.gguf", lambda _: Type.Q8_0), cache_dir, tp=tp), INT8_TOLERANCE
    )


def test_each_rank_quantizes_its_own_shard(family, cache_dir):
    probes = (Probe(family("qwen3.5"), cache_dir, tp=tp, quantization=Quantization.INT8) for tp in (1, 2))
    whole, divided = (probe.generate([random_prompt(50)], 1)[0][1] for probe in probes)
    np.testing.assert_allclose(divided, whole, atol=INT8_TOLERANCE)
