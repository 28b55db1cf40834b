"""The cpu kernels on each ISA that this host has, against NumPy in float64 and against `transformers`."""

import shutil
from functools import reduce

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from transformers import AutoModelForCausalLM

from baton_common.checkpoint import Checkpoint
from baton_common.errors import SetupError
from baton_common.settings import (
    CpuIsa,
    Dtype,
    KernelBackendName,
    KvCacheDtype,
    ModelSettings,
    NodeSettings,
    Quantization,
)
from model_engine.backends import create_backend
from model_engine.backends.batch import Batch
from model_engine.backends.cpu import isa as isa_module
from model_engine.backends.cpu.target import HOST_DOTS, PLAIN
from model_engine.backends.interface import AttentionOptions
from model_engine.cache.state import LayerCacheSpec
from model_engine.weights import WeightLoader, WeightPrecision, WeightSpec
from model_engine.weights.quantization import quantize
from tests.support.engines import INT8_TOLERANCE, Probe, assert_follows, each_isa
from tests.support.gguf_files import GROUPS_OF_32, K_QUANTS, load_random_model, save_gguf
from tests.support.models import random_prompt, save_random_model

BFLOAT16_ISAS = CpuIsa.AMX, CpuIsa.AVX512_BF16
INT16_ISAS = CpuIsa.AVX512_VNNI, CpuIsa.AVX_VNNI, CpuIsa.AVX2
# Widths and depths: ragged, with a short last group, in several slices, and in several submatrices.
SHAPES = (5, 3), (70, 190), (33, 1090), (40, 4500)
ROWS = 1, 2, 5, 6, 7, 17, 32, 49, 300


def bfloat16(values):
    return values.astype(np.float32).astype(ml_dtypes.bfloat16).astype(np.float64)


def backend_with(tensors, isa, tiny_model, tmp_path, cache_dir, quantization=Quantization.NONE, **settings):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    save_file({name: each.astype(ml_dtypes.bfloat16) for name, each in tensors.items()}, folder / "model.safetensors")
    weights = WeightLoader(Checkpoint(ModelSettings(str(folder), cache_dir=cache_dir)), Dtype.AUTO, quantization)
    return create_backend(NodeSettings(device="cpu", cpu_isa=isa, threads=2, **settings), weights, cache_dir)


def matmul(backend, linear, x):
    """Runs the matmul, and asserts that its first rows get the same bits without the others."""
    stack = backend.layer_stack([lambda x, _: linear(x)])
    whole, *parts = (
        stack(rows, Batch.for_encoder(len(rows), 32, {}), lambda: None).copy() for rows in (x, *(x[:n] for n in ROWS))
    )
    assert all(part.tobytes() == whole[: len(part)].tobytes() for part in parts)
    return whole


def as_multiplied(x, matrix, isa, bits):
    """Returns both sides, rounded as the docs say, and the dequantized matrix."""
    if bits == 16:
        return bfloat16(x) if isa in BFLOAT16_ISAS else x, matrix, matrix
    depth, rotation = x.shape[1], reduce(np.kron, [[[1, 1], [1, -1]]] * 6) / 8
    runs = np.pad(x, ((0, 0), (0, -depth % len(rotation)))).reshape(len(x), -1, len(rotation))
    x = in_integers((runs @ rotation).astype(np.float32).reshape(len(x), -1), 256, 127)
    groups = quantize(matrix, bits)
    return (
        x,
        (groups.codes * groups.scales[..., None].astype(float)).reshape(len(matrix), -1)[:, : x.shape[1]],
        groups.values(depth),
    )


def in_integers(x, size, most):
    parts = np.split(x, range(size, x.shape[1], size), axis=1)
    tops = [np.abs(part).max(axis=1, keepdims=True).astype(np.float64) for part in parts]
    codes = [np.rint(part * (most / top).astype(np.float32)) for part, top in zip(parts, tops, strict=True)]
    return np.hstack([code * top / most for code, top in zip(codes, tops, strict=True)])


@pytest.mark.parametrize("bits", [16, 8, 5, 4])
@each_isa
def test_a_matmul_is_that_of_the_rounded_numbers(isa, bits, tiny_model, tmp_path, cache_dir):
    random = np.random.default_rng(0)
    tensors = {f"{shape}": bfloat16(random.normal(size=shape)) for shape in SHAPES}
    tensors |= {f"bias {shape}": bfloat16(random.normal(size=shape[0])) for shape in SHAPES}
    quantization = Quantization.NONE if bits == 16 else Quantization.INT4
    backend = backend_with(tensors, isa, tiny_model, tmp_path, cache_dir, quantization)
    weights = [WeightSpec(f"{shape}", shape, bits, WeightSpec(f"bias {shape}", shape[:1])) for shape in SHAPES]
    layers = [(weight, backend.linear(weight), backend.embedding(weight)) for weight in weights]
    backend.load_weights()
    for weight, linear, embedding in layers:
        x = (random.normal(size=(max(ROWS), weight.shape[1])) * 4096).round().astype(np.float32) / 4096  # exact sums
        left, right, matrix = as_multiplied(x, tensors[weight.name], isa, bits)
        result, expected = matmul(backend, linear, x), left @ right.T + tensors[weight.bias.name]
        if bits == 16 and isa in INT16_ISAS:
            rounding = np.abs(bfloat16(x) @ right.T - x @ right.T)
            assert np.abs(result - expected).mean() < rounding.mean() / 2
            assert np.abs(result - expected).max() < rounding.max() / 2
            np.testing.assert_allclose(embedding(np.arange(len(matrix))), matrix, atol=2**-9)
        else:
            np.testing.assert_allclose(result, expected, atol=2e-3)
            np.testing.assert_array_equal(embedding(np.arange(len(matrix))), matrix)


@each_isa
def test_no_sum_overflows_where_a_row_points_the_way_of_a_column(isa, tiny_model, tmp_path, cache_dir):
    lengths = np.linspace(1, 2, 64)[:, None]  # one of them leaves a column's scale no slack
    matrix = bfloat16(np.vstack([lengths * np.ones(2000), lengths * np.eye(2000)[:64], 1e-25 * np.ones(2000)]))
    backend = backend_with({"w": np.tile(matrix, (16, 1))}, isa, tiny_model, tmp_path, cache_dir)
    linear = backend.linear(WeightSpec("w", (16 * len(matrix), 2000)))
    backend.load_weights()
    x = np.vstack([matrix[:-1], -1e10 * matrix[:-1]]).astype(np.float32)
    np.testing.assert_allclose(matmul(backend, linear, x)[:, : len(matrix)], x @ matrix.T, rtol=0.01)


@pytest.mark.parametrize("kind", K_QUANTS + GROUPS_OF_32, ids=lambda kind: kind.name)
@each_isa
def test_a_matmul_with_a_type_of_gguf_is_that_of_the_files_numbers(isa, kind, tmp_path, cache_dir):
    sizes = {"hidden_size": 256, "intermediate_size": 2304, "head_dim": 64, "num_hidden_layers": 1}
    model = load_random_model(tmp_path / "original", **sizes)
    file = save_gguf(model, tmp_path / "model.gguf", lambda name: kind)
    weights = WeightLoader(Checkpoint(ModelSettings(str(file), cache_dir=cache_dir)), Dtype.AUTO, Quantization.NONE)
    backend = create_backend(NodeSettings(device="cpu", cpu_isa=isa, threads=2), weights, cache_dir)
    matrices = {
        name: model.get_parameter(name).data.numpy()
        for name in ("lm_head.weight", "model.layers.0.mlp.down_proj.weight")
    }
    declared = [WeightSpec(name, matrix.shape) for name, matrix in matrices.items()]
    layers = [(matrices[weight.name], backend.linear(weight), backend.embedding(weight)) for weight in declared]
    backend.load_weights()
    for matrix, linear, embedding in layers:
        x = np.random.default_rng(0).normal(size=(max(ROWS), matrix.shape[1])).astype(np.float32)
        expected = in_integers(x, 256 if kind in K_QUANTS else 32, 127) @ matrix.T
        np.testing.assert_allclose(matmul(backend, linear, x), expected, atol=1e-4)
        np.testing.assert_array_equal(embedding(np.arange(len(matrix))), matrix)


@pytest.mark.parametrize("quantization", Quantization)
@pytest.mark.parametrize("flaw", [np.nan, np.inf])
@each_isa
def test_a_row_that_is_not_finite_shows_it_and_harms_no_other(isa, flaw, quantization, tiny_model, tmp_path, cache_dir):
    backend = backend_with({"w": np.ones((40, 200))}, isa, tiny_model, tmp_path, cache_dir, quantization)
    linear = backend.linear(WeightSpec("w", (40, 200)))
    backend.load_weights()
    x = np.ones((50, 200), np.float32)
    x[1, 150] = flaw
    assert np.isfinite(matmul(backend, linear, x)).sum(axis=1).tolist() == [40, 0] + [40] * 48


@pytest.mark.parametrize("dtype", ["float16", "int8"])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "page_size", "window", "tokens"),
    [
        (3, 1, 64, 32, None, 1100),
        (2, 2, 9, 7, None, 600),
        (4, 2, 80, 1, 300, 900),
        (5, 1, 128, 48, 20, 600),
        (1, 1, 20, 32, None, 9300),  # a split has a second span
    ],
)
@each_isa
def test_attention_is_that_of_the_rounded_numbers(
    isa, heads, kv_heads, head_dim, page_size, window, tokens, dtype, tiny_model, tmp_path, cache_dir
):
    backend = backend_with({"w": np.ones(1)}, isa, tiny_model, tmp_path, cache_dir, page_size=page_size)
    state = LayerCacheSpec.attention("kv", kv_heads, head_dim, dtype=dtype)._replace(window=window)
    random = np.random.default_rng(0)
    positions, pages = np.arange(tokens), random.permutation(tokens // page_size + 1)
    stores = {state: backend.store(state, len(pages))}
    qkv = bfloat16(random.normal(size=(tokens, heads + 2 * kv_heads, head_dim))).astype(np.float16).astype(np.float32)
    qkv[[270, 540], heads : heads + kv_heads] *= 4  # later scores that dwarf all before them

    def attend(step, first=0):
        if not first:  # bytes of all ones are NaN, as a float16 and as a scale
            leftovers = np.full(state.size_bytes, -1, np.int8).view(dtype).reshape(1, *state.shape)
            stores[state].write(np.arange(len(pages) * page_size), leftovers)
        stack, results = backend.layer_stack([backend.attention(state, heads, AttentionOptions())]), []
        for rows in np.split(positions[first:], range(step, tokens - first, step)):
            batch = Batch.of_text(rows[:1], [len(rows)], np.tile(pages, (2, 1, 1)), page_size, rows[:1], stores)
            results.append(stack(qkv[rows].reshape(len(rows), -1), batch, lambda: None).copy())
        return np.vstack(results)

    queries, keys, values = np.split(qkv.astype(np.float64), [heads, heads + kv_heads], axis=1)
    if dtype == "int8":
        queries, keys, values = rotated(queries), in_int8(rotated(keys)), in_int8(values)
    keys, values = (each.repeat(heads // kv_heads, axis=1) for each in (keys, values))
    asked = positions[:: 1 + tokens // 700]
    scores, distances = np.einsum("qhd,khd->hqk", queries[asked], keys) / head_dim**0.5, asked[:, None] - positions
    scores[:, (distances < 0) | (distances >= (window or tokens))] = -np.inf
    weights = np.exp(scores - scores.max(axis=2, keepdims=True))
    expected = np.einsum("hqk,khd->qhd", weights / weights.sum(axis=2, keepdims=True), values).reshape(len(asked), -1)
    whole, tail = attend(tokens), max(0, tokens - 1200)
    errors = np.abs(whole[asked] - expected)  # in int8, a code may round the other way
    assert np.quantile(errors, 0.9) < (0.004 if isa in BFLOAT16_ISAS else 1e-4)
    assert errors.max() < (0.06 if isa in BFLOAT16_ISAS or dtype == "int8" else 1e-4)
    assert whole.tobytes() == attend(37).tobytes()
    assert whole[tail:].tobytes() == attend(1, tail).tobytes() == attend(7, tail).tobytes()


def rotated(heads):
    whole = heads.shape[2] // 16 * 16
    rotation = np.eye(heads.shape[2])
    rotation[:whole, :whole] = reduce(np.kron, [np.eye(whole // 16), *[[[1, 1], [1, -1]]] * 4]) / 4
    return heads @ rotation


def in_int8(heads):
    """Each head has one scale, rounded up to bfloat16's eight digits."""
    fractions, exponents = np.frexp(np.abs(heads).max(axis=2, keepdims=True) / 127)
    scales = np.ldexp(np.ceil(fractions * 256) / 256, exponents)
    return np.rint(heads.astype(np.float32) * (1 / scales).astype(np.float32)) * scales


@pytest.mark.parametrize("name", ["mistral", "qwen2", "qwen3", "qwen3.5", "gpt2"])
@each_isa
def test_a_model_is_no_further_from_float32_than_transformers_in_bfloat16(isa, name, family, cache_dir):
    ((token_ids, logits),) = Probe(family(name), cache_dir, cpu_isa=isa, dtype=Dtype.BFLOAT16).generate(
        [random_prompt(60)], 40
    )
    model = AutoModelForCausalLM.from_pretrained(family(name), dtype=torch.bfloat16)
    with torch.no_grad():
        theirs, exact = (
            model.to(kind)(torch.tensor([token_ids[:-1]])).logits[0, 59:] for kind in (torch.bfloat16, torch.float32)
        )

    def divergence(logits):
        return (exact.softmax(1) * (exact.log_softmax(1) - logits.float().log_softmax(1))).sum(1).mean()

    assert divergence(torch.tensor(logits)) < divergence(theirs)


@pytest.mark.parametrize("name", ["qwen2", "qwen3.5", "gpt2"])
def test_a_model_with_int8_kv_follows_transformers(name, family, cache_dir):
    oracle = AutoModelForCausalLM.from_pretrained(family(name), dtype=torch.float32)
    assert_follows(oracle, Probe(family(name), cache_dir, kv_cache_dtype=KvCacheDtype.INT8), INT8_TOLERANCE)


def test_int8_kv_is_refused_on_other_kernels(tiny_model, cache_dir):
    with pytest.raises(SetupError, match="--kv-cache-dtype int8 needs the cpu kernels"):
        Probe(tiny_model, cache_dir, kv_cache_dtype=KvCacheDtype.INT8, kernels=KernelBackendName.REFERENCE)


def test_one_stream_of_a_model_2048_wide_has_work_for_64_threads(tmp_path, cache_dir):
    sizes = {"hidden_size": 2048, "intermediate_size": 2048, "num_hidden_layers": 1, "head_dim": 64}
    folder = save_random_model(tmp_path, **sizes, num_attention_heads=32, num_key_value_heads=4)
    calls = [call for call, _ in Probe(folder, cache_dir, cpu_isa=CpuIsa.AUTO).engine.runner.stage.body.take_times()]
    units = [(call.name, sum(call.row[2:4])) for call in calls]  # the fixed units, and those of one row
    assert [count >= 64 for name, count in units if name in ("multiply", "attend")] == [True] * 5


@each_isa
def test_numerics_name_the_isa_only_where_it_changes_the_bits(isa, tiny_model, cache_dir):
    for settings in ({"dtype": Dtype.FLOAT16}, {}, {"quantization": Quantization.INT8}):
        probes = [Probe(tiny_model, cache_dir, cpu_isa=each, **settings) for each in (isa, CpuIsa.BASELINE)]
        logits = {probe.generate([random_prompt(20)], 2)[0][1].tobytes() for probe in probes}
        assert len(logits) == len({probe.engine.numerics for probe in probes})


def test_a_file_in_float16_takes_the_baseline_though_its_norms_are_of_another_type(tmp_path, cache_dir):
    file = save_gguf(load_random_model(tmp_path / "original"), tmp_path / "model.gguf")
    automatic, baseline = (Probe(file, cache_dir, cpu_isa=each) for each in (CpuIsa.AUTO, CpuIsa.BASELINE))
    assert (automatic.engine.numerics, automatic.backend.chunk_tokens) == (baseline.engine.numerics, 96)


def test_bfloat16_dot_products_are_the_default_only_on_amd(monkeypatch):
    monkeypatch.setattr(isa_module, "INSTRUCTION_SET", "avx512")
    monkeypatch.setitem(isa_module.ISAS, CpuIsa.BASELINE, isa_module.IsaTraits("avx512", set(), 0, "float32"))
    monkeypatch.setattr(isa_module, "FEATURES", {"avx512vnni", "avx512bf16"})
    for is_intel, expected in ((True, ["avx512-vnni"] * 2), (False, ["avx512-bf16"] * 2)):
        monkeypatch.setattr(isa_module, "IS_INTEL", is_intel)
        assert [
            isa_module.candidates(CpuIsa.AUTO, {each})[0] for each in (WeightPrecision.BFLOAT16, WeightPrecision.INT8)
        ] == expected


def test_an_isa_that_the_cpu_lacks_is_refused(tiny_model, cache_dir, monkeypatch):
    monkeypatch.setattr(isa_module, "FEATURES", set())
    with pytest.raises(SetupError, match=r"This CPU cannot run --cpu-isa amx; it has (avx2, )?baseline"):
        Probe(tiny_model, cache_dir, cpu_isa=CpuIsa.AMX)
    assert "amx" not in Probe(tiny_model, cache_dir, cpu_isa=CpuIsa.AUTO).engine.numerics


@pytest.mark.skipif(CpuIsa.AMX not in isa_module.host_isas(), reason="this CPU has no AMX")
def test_without_permission_to_use_amx_a_node_falls_back_and_says_so(tiny_model, cache_dir, monkeypatch, caplog):
    assert Probe(tiny_model, cache_dir, cpu_isa=CpuIsa.AUTO).engine.numerics.startswith("cpu/amx/")
    monkeypatch.setattr(isa_module, "_XFEATURE_XTILEDATA", 63)  # which Linux refuses
    assert Probe(tiny_model, cache_dir, cpu_isa=CpuIsa.AUTO).engine.numerics.startswith("cpu/avx512-int16/")
    assert "not using this CPU's amx, since the operating system does not allow it" in caplog.text
    with pytest.raises(SetupError, match="Cannot use --cpu-isa amx: the operating system"):
        Probe(tiny_model, cache_dir, cpu_isa=CpuIsa.AMX)


@pytest.mark.skipif(len(HOST_DOTS) == 1, reason="this CPU has no dot-product instructions")
def test_an_isa_that_computes_wrongly_is_not_used(tiny_model, cache_dir, monkeypatch, caplog):
    settings = {"quantization": Quantization.INT8}
    ((_, expected),) = Probe(tiny_model, cache_dir, **settings).generate([b"abc"], 2)
    for isa, traits in isa_module.ISAS.items():
        if traits.dot != PLAIN:  # as if its instruction computed nothing
            monkeypatch.setitem(isa_module.ISAS, isa, traits._replace(dot=99))
    ((_, logits),) = Probe(tiny_model, cache_dir, cpu_isa=CpuIsa.AUTO, **settings).generate([b"abc"], 2)
    assert logits.tobytes() == expected.tobytes()
    assert "matmul gives wrong results; trying the slower baseline" in caplog.text
