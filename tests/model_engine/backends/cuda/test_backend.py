"""Whole models on the cuda backend: in Triton's interpreter, or on the GPU under `make test-gpu`."""

import gc
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from baton_common.checkpoint import Checkpoint
from baton_common.errors import SetupError
from baton_common.protocol.messages import Attempt, GenerateCommand, PoolingText
from baton_common.protocol.sampling_params import SamplingParams
from baton_common.scheduling.slo import SloLimits
from baton_common.scheduling.step_costs import StepCosts
from baton_common.settings import (
    CpuIsa,
    Dtype,
    KernelBackendName,
    ModelSettings,
    NodeSettings,
    Quantization,
    SpeculativeMethod,
)
from model_engine.backends import BrokenKernel, load_or_fall_back
from model_engine.backends.batch import Batch
from model_engine.execution.gpu_footprint import gpu_footprint
from model_engine.parallel.shard_layout import ShardLayout
from model_engine.pooling.engine import PoolingEngine
from model_engine.scheduling.scheduled_chunk import ScheduledChunk
from model_engine.scheduling.sequence import Sequence
from tests.support.adapters import save_adapter
from tests.support.devices import CUDA_DEVICE
from tests.support.engines import Probe
from tests.support.families import FAMILIES
from tests.support.gguf_files import Type, load_random_model, save_gguf
from tests.support.marks import slow_except
from tests.support.models import BOS, EOS, VOCAB_SIZE, random_prompt, save, save_random_model
from tests.support.pooling_models import KINDS, save_embedder
from tests.support.quantized_files import awq, fp8, save_quantized, weights_of

pytest.importorskip("triton")
from model_engine.backends.cuda import graphs, tiles
from model_engine.backends.cuda.kernels import matmul
from model_engine.backends.cuda.kernels.attention import PagedAttention
from model_engine.backends.cuda.matrices import MatrixStore
from tests.support.gpu_work import BFLOAT16_TOLERANCE, ON_CUDA, DeviceWork, cuda_probe, no_hidden_waits

IS_GPU = CUDA_DEVICE != "cpu"
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 128, "initializer_range": 0.05}
WIDE |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}


def assert_follows_the_reference(probe, plain, tolerance, lengths=(1, 20), **options):
    """A router's near tie may fall the other way, so one row may be off."""
    errors = []
    for token_ids, logits in probe.generate([random_prompt(length) for length in lengths], 3, **options):
        logs = [token_ids[:end] for end in (-3, -2, -1)]
        adapters = {name: value[len(errors) // 3 :][:1] * 3 for name, value in options.items()}
        expected = np.concatenate([each for _, each in plain.generate(logs, 1, **adapters)])
        assert expected.std() > 0.5, "flat logits would hide a mistake"
        errors += np.abs(logits - expected).max(axis=1).tolist()
    has_experts = any("expert" in name for name in probe.backend._weights.names)
    np.testing.assert_allclose(sorted(errors)[: len(errors) - has_experts], 0, atol=tolerance)


def reference(model, cache_dir, *adapters, **settings):
    return Probe(model, cache_dir, *adapters, kernels=KernelBackendName.REFERENCE, **settings)


def sequence_of(prompt, new_tokens, number=0, **sampling):
    request = Attempt("test", number, 0), tuple(prompt), len(prompt) + new_tokens, SamplingParams(**sampling)
    return Sequence.of(GenerateCommand(*request))


@pytest.mark.parametrize("name", slow_except(FAMILIES, "qwen3"))
def test_each_family_follows_the_reference(name, family, cache_dir):
    probe, lengths = cuda_probe(family(name), cache_dir, dtype=Dtype.FLOAT32), (1, 33, 300) if IS_GPU else (7,)
    assert_follows_the_reference(probe, reference(family(name), cache_dir), 0.03, lengths)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_no_bit_depends_on_the_batch_the_chunks_or_a_recompute(name, family, cache_dir):
    """In the checkpoint's precision. The answer is also prefilled, as after a failover. On a GPU it crosses splits."""
    prompt, tokens = (random_prompt(500), 40) if IS_GPU else (random_prompt(6), 2)
    others = [random_prompt(length) for length in ((1, 700, 130) if IS_GPU else (9,))]
    probe = cuda_probe(family(name), cache_dir, chunk_tokens=256)
    token_ids, alone = probe.generate([prompt], tokens)[0]
    probe.engine.scheduler.chunk_budget = probe.engine.scheduler.chunk_budget._replace(
        max_chunk_tokens=100 if IS_GPU else 20
    )
    among, recomputed, *_ = probe.generate([prompt, token_ids[:-1], *others], tokens)
    assert among[1].tobytes() == alone.tobytes()
    assert recomputed[1][0].tobytes() == alone[-1].tobytes()
    expected = reference(family(name), cache_dir).generate([prompt], 1)[0][1][0]
    assert np.abs(alone[0] - expected).mean() < BFLOAT16_TOLERANCE / 2


def k_quants(folder):
    kinds = {"v_proj": Type.Q6_K, "down_proj": Type.Q5_K, "embed_tokens": Type.Q6_K}
    model = load_random_model(folder, **WIDE, tie_word_embeddings=True)
    return save_gguf(model, folder / "model.gguf", lambda name: kinds.get(name.split(".")[-2], Type.Q4_K))


def groups_of_32(folder):
    kinds = {"k_proj": Type.Q8_0, "o_proj": Type.MXFP4, "down_proj": Type.Q5_0}
    return save_gguf(
        load_random_model(folder, **WIDE), folder / "m.gguf", lambda name: kinds.get(name.split(".")[-2], Type.Q4_0)
    )


def packed(pack, description, folder):
    model = load_random_model(folder / "original", **WIDE)
    save_quantized(model, folder / "original", folder / "packed", pack, description)
    return folder / "packed"


FP8_BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
# How to save it, its --quantization, and the most bits that a weight of a layer may take.
QUANTIZED = {
    "int8": (partial(save_random_model, **WIDE, tie_word_embeddings=True), Quantization.INT8, 8.2),
    "int4": (partial(save_random_model, **WIDE | {"num_hidden_layers": 3}), Quantization.INT4, 6.6),
    "k-quants": (k_quants, Quantization.NONE, 5.5),
    "groups of 32": (groups_of_32, Quantization.NONE, 5.1),
    "fp8": (
        partial(packed, partial(fp8, block=(128, 128), name="weight_scale_inv"), FP8_BLOCKS),
        Quantization.NONE,
        8.4,
    ),
    "awq": (partial(packed, awq, {"quant_method": "awq", "version": "GEMM"}), Quantization.NONE, 5.6),
}


@pytest.mark.parametrize("name", slow_except(QUANTIZED, "fp8"))
def test_quantized_weights_stay_quantized(name, tmp_path, cache_dir):
    create, quantization, bits = QUANTIZED[name]
    probe = cuda_probe(model := create(tmp_path), cache_dir, quantization=quantization)
    assert_follows_the_reference(probe, reference(model, cache_dir, quantization=quantization), 0.1, lengths=[5])
    in_layers = [spec for spec in probe.backend._matrices._planes if ".layers." in spec.weights[0].name]
    assert 8 * sum(spec.size_bytes for spec in in_layers) < bits * sum(spec.width * spec.depth for spec in in_layers)
    checkpoint = Checkpoint(ModelSettings(str(model), cache_dir=cache_dir))
    planned = gpu_footprint(checkpoint, weights_of(model, cache_dir, quantization), ShardLayout(), in_float32=False)
    assert planned.weight_bytes == probe.backend.weight_bytes


@pytest.mark.slow
def test_adapters_share_a_batch(tiny_model, tmp_path, cache_dir):
    save_adapter(tiny_model, tmp_path / "a")
    save_adapter(tiny_model, tmp_path / "b", 1, r=9, target_modules=["v_proj", "down_proj"])
    modules = [f"{name}={tmp_path / name}" for name in "ab"]
    probe, plain = (
        cuda_probe(tiny_model, cache_dir, modules, dtype=Dtype.FLOAT32),
        reference(tiny_model, cache_dir, modules),
    )
    assert_follows_the_reference(probe, plain, 0.03, lengths=(3, 9, 20), adapters=[2, 0, 1])


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_an_embedding_follows_the_reference_and_not_its_batch(kind, tmp_path, cache_dir):
    checkpoint = Checkpoint(ModelSettings(str(save_embedder(tmp_path, kind)), cache_dir=cache_dir))
    ours, plain = (
        PoolingEngine(checkpoint, NodeSettings(**each))
        for each in (ON_CUDA, {"device": "cpu", "kernels": KernelBackendName.REFERENCE})
    )
    texts = [PoolingText(tuple(random_prompt(length))) for length in (20, 1, 7)]
    assert ours.numerics.startswith("cuda/")
    np.testing.assert_allclose(vectors := ours.run(texts), plain.run(texts), atol=2e-3)
    assert ours.run(texts[2:]).tobytes() == vectors[2].tobytes()


@pytest.mark.slow
def test_a_decoder_with_no_file_of_its_own_uses_the_attention_kernel(tmp_path, cache_dir):
    config = AutoConfig.for_model("starcoder2", **WIDE, vocab_size=VOCAB_SIZE, bos_token_id=BOS, eos_token_id=EOS)
    probe = cuda_probe(save(AutoModelForCausalLM.from_config(config), tmp_path), cache_dir, cpu_isa=CpuIsa.AUTO)
    assert probe.engine.numerics.startswith("transformers/")
    assert_follows_the_reference(probe, reference(tmp_path, cache_dir, cpu_isa=CpuIsa.AUTO), 0.03)


@pytest.mark.slow
def test_a_draft_model_changes_no_token(tiny_model, cache_dir):
    probe = cuda_probe(tiny_model, cache_dir, speculative_model=str(tiny_model))
    probe.engine.step_times.costs, drafted, step = StepCosts(step_s=100.0), [], probe.engine.runner.launch
    probe.engine.runner.launch = lambda chunks: drafted.extend(chunks[0].draft) or step(chunks)
    probe.engine.scheduler.add(sequence := sequence_of([1, 2, 3], 8))
    sequence.limits = SloLimits(itl_s=1e6)
    while probe.engine.step():
        pass
    assert len(drafted) > 3
    assert sequence.token_ids == cuda_probe(tiny_model, cache_dir).generate([[1, 2, 3]], 8)[0][0]


@pytest.mark.slow
def test_ranks_that_sum_through_the_host_follow_the_reference(family, cache_dir):
    probe = cuda_probe(family("qwen3-moe"), cache_dir, dtype=Dtype.FLOAT32, tp=2, pp=2)
    assert_follows_the_reference(probe, reference(family("qwen3-moe"), cache_dir), 0.03)


@pytest.mark.parametrize("name", slow_except(["llama3", "qwen3", "gemma3", "gpt2"], "gemma3"))
def test_a_dense_layer_takes_at_most_ten_launches(name, family, cache_dir, monkeypatch):
    monkeypatch.setattr(graphs, "_SIZES", ())
    engine = cuda_probe(family(name), cache_dir).engine
    stage, chunk = engine.runner.stage, ScheduledChunk(sequence_of([1, 2], 1), engine.scheduler.allocate(2, []), 0, 2)
    x = stage.embed(batch := Batch.of([chunk], stage.pool))
    with DeviceWork(monkeypatch) as work:
        stage.body(x, batch, lambda: None)
    assert 8 <= work.counts["launches"] // 3 <= 10  # the rest is the copy of the batch's indices
    assert not work.counts["waits"]


@pytest.mark.parametrize(
    "has_penalties", slow_except([False, True], False), ids=["running ahead", "penalties and drafts"]
)
def test_the_host_waits_once_in_a_step(has_penalties, tiny_model, cache_dir, monkeypatch):
    probe = cuda_probe(
        tiny_model, cache_dir, speculative=SpeculativeMethod.NGRAM if has_penalties else SpeculativeMethod.NONE
    )
    del probe.backend.sample  # the probe's own, which fetches the logits
    engine, steps = probe.engine, []
    if has_penalties:
        monkeypatch.setattr(
            engine.speculator, "extend", lambda chunks, _: [replace(each, draft=(7, 7)) for each in chunks]
        )
    sampling = {"presence_penalty": 0.1, "logit_bias": ((7, 100.0),)} if has_penalties else {"top_p": 0.9}
    for number in range(2):
        engine.scheduler.add(sequence_of([7, 8, 9], 9 if has_penalties else 3, number, **sampling))
    with DeviceWork(monkeypatch) as work, no_hidden_waits():
        while output := engine.step():
            steps.append((len(output.results), len(engine.in_flight)))
    assert steps == ([(6, 0)] * 3 if has_penalties else [(2, 1), (2, 1), (2, 0)])
    assert work.counts["waits"] == len(steps)


@pytest.mark.slow
def test_one_graph_serves_any_mixture_of_prefills_and_decodes(tiny_model, cache_dir, monkeypatch):
    probe, replay, replayed = cuda_probe(tiny_model, cache_dir, chunk_tokens=8), graphs.GraphedLayers._replay, []

    def noted(self, x, batch):
        out = replay(self, x, batch)
        replayed.extend(
            [(tuple(np.diff(batch.row_bounds)), out is not None)] * (self is probe.engine.runner.stage.body)
        )
        return out

    monkeypatch.setattr(graphs.GraphedLayers, "_replay", noted)
    probe.generate([random_prompt(2), random_prompt(8)], 2)
    assert replayed == [((2, 6), True), ((1, 2), True), ((1,), True)]


@pytest.mark.slow
def test_the_nodes_of_a_device_share_one_copy_of_the_weights_which_outlives_its_maker(tmp_path, cache_dir, monkeypatch):
    model, fills, fill = save_random_model(tmp_path, num_hidden_layers=1), [], MatrixStore._fill
    monkeypatch.setattr(MatrixStore, "_fill", lambda store: fills.append(fill(store)))

    def logits(probe):
        return probe.generate([[1, 2, 3]], 1)[0][1].tobytes()

    first, second = (cuda_probe(model, cache_dir) for _ in range(2))
    expected = logits(first)
    del first
    gc.collect()
    third = cuda_probe(model, cache_dir)
    assert (logits(second), logits(third), len(fills)) == (expected, expected, 1)
    assert logits(cuda_probe(model, cache_dir, dtype=Dtype.FLOAT32)) != expected
    del second, third
    gc.collect()
    assert (logits(cuda_probe(model, cache_dir)), len(fills)) == (expected, 3)


@pytest.mark.parametrize(
    "fault",
    slow_except(["differs from the reference", "gives a row other bits", "cannot run here"], "gives a row other bits"),
)
def test_a_node_whose_kernel_is_wrong_warns_and_uses_the_reference(fault, tiny_model, cache_dir, monkeypatch, caplog):
    def wrong(*arguments):
        assert fault != "cannot run here", "out of shared memory"
        out = attend(*arguments)
        return 2 * out if fault.startswith("differs") else out + 1e-5 * len(out)

    attend = PagedAttention.__call__
    monkeypatch.setattr(PagedAttention, "__call__", wrong)
    probe = Probe(tiny_model, cache_dir, **ON_CUDA)
    assert f"the cuda kernel for attention {fault}" in caplog.text
    assert probe.engine.numerics.startswith("reference/")
    logits, expected = (each.generate([[1, 2, 3]], 3)[0][1] for each in (probe, reference(tiny_model, cache_dir)))
    np.testing.assert_allclose(logits, expected, atol=0.02)


def test_a_rank_whose_kernel_is_wrong_does_not_fall_back_without_its_peers():
    def load(settings):
        if settings.kernels is not KernelBackendName.REFERENCE:
            raise BrokenKernel("the cuda kernel for attention cannot run here")

    with pytest.raises(SetupError, match="attention cannot run here; give all ranks --kernels reference"):
        load_or_fall_back(load, NodeSettings(tp=2))


@pytest.mark.slow
def test_a_gpu_whose_tiles_add_in_different_orders_keeps_to_one(tiny_model, cache_dir, monkeypatch, caplog):
    def varying(*arguments, tile, **options):
        return multiply(*arguments, tile=tile, **options).add_(1e-5 * tile.rows)

    multiply, shape = matmul.multiply, tiles.MatmulShape(4096, 4096, torch.bfloat16, is_quantized=False)
    with monkeypatch.context() as patch:
        patch.setattr(matmul, "multiply", varying)
        patch.setattr(tiles, "_sole_tile", [])
        probe = cuda_probe(tiny_model, cache_dir)
        assert "one serves all" in caplog.text
        assert len(shape.all_tiles()) == 1
        assert_follows_the_reference(probe, reference(tiny_model, cache_dir), BFLOAT16_TOLERANCE, lengths=[5])
    tiles._fastest.cache_clear()
    assert len(shape.all_tiles()) > 1
