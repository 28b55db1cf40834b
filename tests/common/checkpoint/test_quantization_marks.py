"""What cannot be read is known from the config, so these folders have no weights."""

import json

import pytest

from baton_common.checkpoint import Checkpoint
from baton_common.errors import SetupError
from baton_common.settings import ModelSettings

COMPRESSED = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"group_0": {"weights": {"num_bits": 4, "group_size": 128}}},
    "sparsity_config": {},
    "transform_config": {},
}


def checkpoint_with(folder, **files):
    for name, content in ({"config": {}} | files).items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return Checkpoint(ModelSettings(str(folder)))


@pytest.mark.parametrize(
    ("description", "marks"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "quant_method=bitsandbytes"),
        ({"load_in_8bit": True}, "quant_method=bitsandbytes"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "quant_method=modelopt"),
        ({"quant_method": "awq", "bits": 4, "version": "gemm", "zero_point": True}, ""),
        ({"quant_method": "awq", "version": "GEMV"}, "quant_method=awq version=GEMV"),
        ({"quant_method": "awq", "zero_point": False}, "quant_method=awq zero_point=False"),
        ({"quant_method": "awq", "backend": "llm-awq"}, "quant_method=awq backend=llm-awq"),
        ({"quant_method": "gptq", "bits": 4, "desc_act": True, "is_marlin_format": False}, ""),
        ({"quant_method": "gptq", "is_marlin_format": True}, "quant_method=gptq is_marlin_format=True"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "quant_method=gptq checkpoint_format=marlin"),
        ({"quant_method": "gptq", "pack_dtype": "int16"}, "quant_method=gptq pack_dtype=int16"),
        (COMPRESSED, ""),
        (COMPRESSED | {"format": "dense", "config_groups": None, "kv_cache_scheme": {"num_bits": 8}}, ""),
        (COMPRESSED | {"format": "marlin-24"}, "quant_method=compressed-tensors format=marlin-24"),
        (
            COMPRESSED | {"sparsity_config": {"format": "sparse-24-bitmask"}},
            "quant_method=compressed-tensors sparsity_config=sparse-24-bitmask",
        ),
        (
            COMPRESSED | {"transform_config": {"config_groups": {"R1": {"type": "hadamard"}}}},
            "quant_method=compressed-tensors transform_config=R1",
        ),
    ],
)
def test_only_what_cannot_be_read_is_marked(description, marks, tmp_path):
    checkpoint = checkpoint_with(tmp_path, config={"quantization_config": description})
    assert checkpoint.quantization_marks == marks.split()


@pytest.mark.parametrize(
    ("files", "method", "is_readable"),
    [
        ({"config": {"text_config": {"quantization_config": {"quant_method": "fp8"}}}}, "fp8", True),
        ({"config": {"compression_config": COMPRESSED}}, "compressed-tensors", True),
        ({"config": {"quantization": {"bits": 4}, "quantization_config": {"quant_method": "mxfp4"}}}, "mlx", False),
        ({"quantize_config": {"bits": 4}}, "gptq", True),
        ({"config": {"model_type": "gpt2"}, "quantize_config": {"bits": 4}}, "gptq", False),
        ({"quant_config": {"w_bit": 4, "version": "GEMM"}}, "awq", True),
        ({"config": {"quantization_config": {"quant_method": "gptq"}}, "quantize_config": {"bits": 5}}, "gptq", False),
    ],
)
def test_the_description_is_found_where_each_tool_puts_it(files, method, is_readable, tmp_path):
    checkpoint = checkpoint_with(tmp_path, **files)
    assert (checkpoint.quantization.method, not checkpoint.quantization_marks) == (method, is_readable)


def test_floats_have_no_quantization(tmp_path):
    checkpoint = checkpoint_with(tmp_path, config={"quantization_config": None})
    assert (checkpoint.quantization, checkpoint.quantization_marks) == (None, [])


@pytest.mark.parametrize("description", ["awq", {"quant_method": "fp8", "weight_block_size": [128]}])
def test_a_malformed_description_is_refused(description, tmp_path):
    with pytest.raises(SetupError, match="quantization_config is malformed"):
        _ = checkpoint_with(tmp_path, config={"quantization_config": description}).quantization
