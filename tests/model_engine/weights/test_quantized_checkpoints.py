"""Checkpoints that other tools have quantized, against the floats that their tensors stand for."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from baton_common.errors import SetupError
from baton_common.settings import CpuIsa, KernelBackendName, Quantization
from model_engine.weights import WeightSpec
from tests.support.engines import INT8_TOLERANCE, Probe, assert_follows
from tests.support.gguf_files import load_random_model
from tests.support.quantized_files import (
    awq,
    fp4,
    fp8,
    gptq,
    int8,
    packed_integers,
    save_quantized,
    save_tensors,
    weights_of,
)

GPTQ, AWQ, FP8 = ({"quant_method": method} for method in ("gptq", "awq", "fp8"))
FP8_BLOCKS = FP8 | {"weight_block_size": [128, 128]}
fp8_blocks = partial(fp8, block=(128, 128), name="weight_scale_inv")


def compressed(form, **weights):
    groups = {"group_0": {"weights": {"num_bits": 4} | weights}}
    return {"quant_method": "compressed-tensors", "format": f"{form}-quantized", "config_groups": groups}


# The packer, the config's description, and the precision in which the matrix is kept.
FORMATS = {
    "fp8 tensor": (fp8, FP8, "float16"),
    "fp8 channel": (partial(fp8, block=(1, 192)), {"quant_method": "fbgemm_fp8"}, "float16"),
    "fp8 block": (fp8_blocks, FP8_BLOCKS, "float16"),
    "fp8 ue8m0": (partial(fp8_blocks, scale_type=torch.float8_e8m0fnu), FP8_BLOCKS, "float16"),
    "fp8 ue8m0 in bytes": (partial(fp8_blocks, scale_type=torch.uint8), FP8_BLOCKS, "float16"),
    "awq": (awq, AWQ | {"version": "GEMM"}, "q5_0"),
    "gptq": (gptq, GPTQ, "q4_0"),
    "gptq short last group": (partial(gptq, group=128), GPTQ | {"group_size": 128}, "q4_0"),
    "gptq one group": (partial(gptq, group=-1), GPTQ | {"group_size": -1}, "q4_0"),
    "gptq groups of 16": (partial(gptq, group=16), GPTQ, "float16"),
    "gptq asymmetric": (partial(gptq, symmetric=False), GPTQ, "q5_0"),
    "gptq v2": (partial(gptq, symmetric=False, version=2), GPTQ | {"checkpoint_format": "gptq_v2"}, "q5_0"),
    "gptq act-order": (partial(gptq, symmetric=False, act_order=True), GPTQ, "float16"),
    "gptq 2 bits": (partial(gptq, bits=2, symmetric=False), GPTQ, "q4_0"),
    "gptq 3 bits": (partial(gptq, bits=3, symmetric=False), GPTQ, "q4_0"),
    "gptq 8 bits": (partial(gptq, bits=8), GPTQ, "q8_0"),
    "gptq 8 bits asymmetric": (partial(gptq, bits=8, symmetric=False), GPTQ, "float16"),
    "packed": (partial(packed_integers, group=128), compressed("pack", group_size=128), "q4_0"),
    "packed asymmetric": (partial(packed_integers, symmetric=False), compressed("pack"), "q5_0"),
    "packed act-order": (partial(packed_integers, act_order=True), compressed("pack"), "float16"),
    "packed 8 bits": (partial(packed_integers, bits=8, group=-1), compressed("pack"), "q8_0"),
    "int8": (int8, compressed("int"), "q8_0"),
    "int8 asymmetric": (partial(int8, symmetric=False), compressed("naive"), "float16"),
    "float block": (partial(fp8, block=(128, 128)), compressed("float", block_structure=[128, 128]), "float16"),
    "mxfp4": (fp4, compressed("mxfp4-pack"), "mxfp4"),
    "nvfp4": (partial(fp4, group=16), compressed("nvfp4-pack"), "float16"),
}


def random_matrix(*shape):
    """The first row has one sign and the second the other, which gives the lowest and the highest zero point."""
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0)) / 20
    matrix[..., 0, :], matrix[..., 1, :] = matrix[..., 0, :].abs(), -matrix[..., 1, :].abs()
    return matrix


def under(module, parts):
    return {f"{module}.{end}": part for end, part in parts.items()}


def assert_reads(weights, name, expected, precision):
    """Whole, and cut as for fused rows and for tensor parallelism."""
    whole, (rows, columns) = WeightSpec(name, tuple(expected.shape)), expected.shape
    cuts = [
        (whole, expected),
        (whole.rows(range(rows - 5, rows), range(3, 9)), torch.cat([expected[-5:], expected[3:9]])),
        (whole.columns(range(32, columns)), expected[:, 32:]),
    ]
    for weight, values in cuts:
        kept = weights.precision_of(weight)
        assert kept == precision
        np.testing.assert_allclose(weights.read(weight), values, rtol=1e-6)
        if kept.is_integer:
            groups = weights.read_groups(weight, kept)
            assert set(np.unique(groups.codes)) <= set(kept.levels or range(-128, 128))
            np.testing.assert_array_equal(groups.values(values.shape[1]), values)


@pytest.mark.parametrize("name", FORMATS)
def test_a_matrix_reads_as_the_floats_that_it_stands_for(name, tmp_path, cache_dir):
    pack, description, precision = FORMATS[name]
    parts, expected = pack(random_matrix(160, 192))
    tensors = under("q_proj", parts) | {"self_attn.k_scale": torch.ones(())}
    weights = weights_of(save_tensors(tmp_path, tensors, description), cache_dir)
    assert list(weights.names) == ["q_proj.weight"]
    assert_reads(weights, "q_proj.weight", expected, precision)


@pytest.mark.parametrize("size", [1e-6, 1e8])
def test_scales_that_float16_would_lose_are_not_put_in_it(size, tmp_path, cache_dir):
    parts, expected = packed_integers(size * random_matrix(32, 64))
    weights = weights_of(save_tensors(tmp_path, under("m", parts), compressed("pack")), cache_dir)
    assert_reads(weights, "m.weight", expected, "bfloat16")


def test_the_experts_of_gpt_oss_are_matrices_of_their_own(tmp_path, cache_dir):
    torch.manual_seed(0)
    tensors, floats = {"gate_up_proj_bias": torch.ones(3, 192).bfloat16()}, {}
    for kind, grid in {"gate_up": (3, 192, 2), "down": (3, 64, 3)}.items():
        blocks, scales = torch.randint(256, (*grid, 16)).byte(), torch.randint(115, 128, grid).byte()
        scales[2] = 0  # as in an expert of zeros
        blocks[2] = 0
        tensors |= {f"{kind}_proj_blocks": blocks, f"{kind}_proj_scales": scales}
        floats[kind] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)  # [experts, in, out]
    weights = weights_of(save_tensors(tmp_path, under("mlp.experts", tensors), {"quant_method": "mxfp4"}), cache_dir)

    assert [name for name in weights.names if not name.endswith(".weight")] == ["mlp.experts.gate_up_proj_bias"]
    stacks = {"gate": floats["gate_up"][..., 0::2], "up": floats["gate_up"][..., 1::2], "down": floats["down"]}
    for part, stack in stacks.items():
        for expert, matrix in enumerate(stack):
            assert_reads(weights, f"mlp.experts.{expert}.{part}_proj.weight", matrix.T, "mxfp4")


@pytest.mark.parametrize("is_fp4", [False, True])
def test_stacked_experts_in_an_fp8_checkpoint_read_as_a_stack_of_floats(is_fp4, tmp_path, cache_dir):
    torch.manual_seed(0)
    codes = torch.randint(256, (3, 256, 192)).char() if is_fp4 else torch.randn(3, 256, 384).to(torch.float8_e4m3fn)
    scales = torch.randint(115, 128, (3, 256, 12)).byte() if is_fp4 else torch.rand(3, 2, 3)
    expected = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
    tensors = under("experts", {"down_proj": codes, "down_proj_scale_inv": scales})
    weights = weights_of(save_tensors(tmp_path, tensors, FP8_BLOCKS), cache_dir)
    assert list(weights.names) == ["experts.down_proj"]
    stack = WeightSpec("experts.down_proj", (3, 256, 384))
    np.testing.assert_array_equal(weights.read(stack), expected)
    np.testing.assert_array_equal(weights.read(stack.rows(range(1, 2))), expected[1:2])


def test_autogptq_has_its_own_files_and_biases_of_zeros(tmp_path, cache_dir):
    parts, expected = gptq(random_matrix(32, 64))
    tensors = under("m", parts) | {"m.bias": torch.zeros(32), "other.bias": torch.ones(32)}
    (save_tensors(tmp_path, tensors, None) / "model.safetensors").rename(tmp_path / "gptq_model-4bit-32g.safetensors")
    (tmp_path / "quantize_config.json").write_text(json.dumps(description := {"bits": 4, "group_size": 32}))
    weights = weights_of(tmp_path, cache_dir)
    assert_reads(weights, "m.weight", expected, "q4_0")
    assert weights.unused == ["other.bias"]

    (tmp_path / "quantize_config.json").write_text(json.dumps(description | {"checkpoint_format": "gptq_v2"}))
    assert weights_of(tmp_path, cache_dir).digest != weights.digest


@pytest.mark.parametrize(
    ("name", "change", "complaint"),
    [
        ("gptq", {"qzeros": None}, "no tensor m.qzeros"),
        ("gptq", {"scales": torch.ones(2, 31)}, r"m.scales, stored as F32 \(2, 31\), does not fit"),
        ("gptq", {"g_idx": torch.full((64,), 2)}, "m.g_idx"),
        ("awq", {"qweight": torch.ones(32, 8).int()}, "m.qzeros"),
        ("fp8 tensor", {"weight_scale": torch.ones(2)}, "m.weight_scale"),
        ("fp8 tensor", {"weight_scale": None}, "m.weight is stored as F8_E4M3"),
    ],
)
def test_parts_that_do_not_fit_are_refused_by_name(name, change, complaint, tmp_path, cache_dir):
    pack, description, _ = FORMATS[name]
    parts = {end: part for end, part in (pack(random_matrix(32, 64))[0] | change).items() if part is not None}
    save_tensors(tmp_path, under("m", parts) | {"table.weight": torch.ones(64, 64)}, description)
    with pytest.raises(SetupError, match=complaint):
        weights_of(tmp_path, cache_dir).check(WeightSpec("m.weight", (32, 64)))


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    original = tmp_path_factory.mktemp("original")
    model = load_random_model(original, hidden_size=128, intermediate_size=192, head_dim=32, initializer_range=0.08)

    def save(name):
        folder = tmp_path_factory.mktemp("quantized") / "model"
        return save_quantized(model, original, folder, *FORMATS[name][:2]), folder

    return save


@pytest.mark.parametrize(("name", "tp"), [("fp8 block", 2), ("awq", 2), ("gptq act-order", 1)])
def test_a_model_gives_the_logits_of_its_dequantized_weights(name, tp, quantized, cache_dir):
    oracle, folder = quantized(name)
    assert_follows(oracle, Probe(folder, cache_dir, kernels=KernelBackendName.REFERENCE, tp=tp))


@pytest.mark.parametrize(
    ("name", "bits", "tolerance"),
    [
        ("gptq", 4.5, INT8_TOLERANCE),
        ("fp8 block", 16, 0.03),
        pytest.param("awq", 5.5, INT8_TOLERANCE, marks=pytest.mark.slow),
        pytest.param("int8", 8.5, INT8_TOLERANCE, marks=pytest.mark.slow),
        pytest.param("mxfp4", 4.5, INT8_TOLERANCE, marks=pytest.mark.slow),
    ],
)
def test_the_cpu_kernels_keep_a_model_in_the_bits_of_its_precision(name, bits, tolerance, quantized, cache_dir):
    oracle, folder = quantized(name)
    probe = Probe(folder, cache_dir, cpu_isa=CpuIsa.AUTO if bits < 16 else CpuIsa.BASELINE)
    assert_follows(oracle, probe, tolerance)
    expected = sum(each.numel() * (bits if "_proj" in key else 16) / 8 for key, each in oracle.named_parameters())
    assert probe.backend.weight_bytes == pytest.approx(expected, rel=0.08)


@pytest.mark.parametrize(("name", "precision"), [("fp8 block", "int8"), ("gptq act-order", "int8"), ("awq", "q5_0")])
def test_quantization_shrinks_what_would_be_floats_and_leaves_the_rest(name, precision, tmp_path, cache_dir):
    pack, description, _ = FORMATS[name]
    parts, expected = pack(random_matrix(32, 256))
    weights = weights_of(save_tensors(tmp_path, under("m", parts), description), cache_dir, Quantization.INT8)
    kept = weights.precision_of(weight := WeightSpec("m.weight", (32, 256)))
    assert kept == precision
    np.testing.assert_allclose(weights.read_groups(weight, kept).values(256), expected, atol=0.004)
