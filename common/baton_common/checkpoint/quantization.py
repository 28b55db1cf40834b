"""How another tool has quantized a checkpoint, and whether Baton can read that, from the config alone."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from baton_common.errors import UnsupportedModel

# Older tools describe their work in a file of their own, which then does not name the method.
METHOD_OF_FILE = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}

Options: TypeAlias = Mapping[str, Any]

# For each method, the options that change what is stored, with the values that Baton reads. Each may be left out.
_READABLE: dict[str, dict[str, list[Any]]] = {
    "fp8": {},
    "fbgemm_fp8": {},
    "mxfp4": {},
    "awq": {
        **{key: [4] for key in ("bits", "w_bit")},
        **{key: ["gemm"] for key in ("version", "format", "checkpoint_format")},
        "zero_point": [True],
    },
    "gptq": {
        **{key: ["gptq", "gptq_v2"] for key in ("format", "checkpoint_format")},
        **{key: [] for key in ("is_marlin_format", "adapter", "rotation")},
        "bits": [2, 3, 4, 8],
        "pack_dtype": ["int32"],
    },
    "compressed-tensors": {},
}
_COMPRESSED_FORMATS = [
    f"{kind}-quantized" for kind in ("pack", "int", "float", "naive", "nvfp4-pack", "mxfp4-pack", "mxfp8")
]


@dataclass(frozen=True)
class CheckpointQuantization:
    """Only what the tensors do not show. Their bits, for one, follow from their shapes, and may differ by layer."""

    method: str
    unreadable: tuple[str, ...] = ()  # the options that Baton does not implement, as `key=value`
    blocks: tuple[tuple[int, int], ...] = ()  # the rows and columns that share a scale, for each scheme in use
    zeros_are_one_less: bool = False  # as in GPTQ's first format
    file_stem: str | None = None  # AutoGPTQ does not call its file `model`


def describe_quantization(config: Options, files: Mapping[str, Options]) -> CheckpointQuantization | None:
    """`files` has the content of those in `METHOD_OF_FILE` that the checkpoint has."""
    configs = config, config.get("text_config") or {}
    if any(each.get("quantization") for each in configs):  # MLX may leave the original's description beside its own
        return CheckpointQuantization("mlx", ("quant_method=mlx",))
    described = [
        each[key] for key in ("quantization_config", "compression_config") for each in configs if each.get(key)
    ]
    in_files = [{"quant_method": METHOD_OF_FILE[name], **content} for name, content in files.items()]
    if not described and not in_files:
        return None
    try:
        options = {key: value for each in in_files[:1] + described[:1] for key, value in each.items()}
        return _describe(options, config.get("model_type"))
    except (AttributeError, TypeError, ValueError) as error:
        raise UnsupportedModel(f"The checkpoint's quantization_config is malformed: {error}.") from error


def _describe(options: Options, model_type: str | None) -> CheckpointQuantization:
    method = str(options.get("quant_method", "bitsandbytes" if "load_in_8bit" in options else "unknown")).lower()
    if method not in _READABLE:
        return CheckpointQuantization(method, (f"quant_method={method}",))
    unreadable, schemes = list(_unreadable(options, _READABLE[method])), [options]
    if method == "awq" and options.get("backend") == "llm-awq":
        unreadable.append("backend=llm-awq")
    if method in ("awq", "gptq") and model_type == "gpt2":  # its matrices are transposed, but not once they are packed
        unreadable.append("model_type=gpt2")
    if method == "compressed-tensors":
        groups = [group for group in (options.get("config_groups") or {}).values() if group.get("weights")]
        unreadable += _unreadable_compression(options, groups)
        schemes = [group["weights"] for group in groups]
    is_v2 = "gptq_v2" in (options.get("checkpoint_format"), options.get("format"))
    stem = options.get("model_file_base_name") or f"gptq_model-{options.get('bits')}bit-{options.get('group_size')}g"
    return CheckpointQuantization(
        method,
        (f"quant_method={method}", *dict.fromkeys(unreadable)) if unreadable else (),
        tuple(filter(None, map(_block, schemes))),
        zeros_are_one_less=method == "gptq" and not is_v2,
        file_stem=stem if method == "gptq" else None,
    )


def _unreadable(options: Options, readable: Mapping[str, list[Any]]) -> Iterator[str]:
    for key, values in readable.items():
        value = options.get(key)
        is_fine = value is None or (value.lower() if isinstance(value, str) else value) in values
        if not is_fine and (values or value):  # with no values to choose from, an option must be off
            yield f"{key}={value}"


def _unreadable_compression(options: Options, groups: list[Options]) -> Iterator[str]:
    for group in groups:
        if (form := group.get("format") or options.get("format")) not in _COMPRESSED_FORMATS:
            yield f"format={form}"
    if (sparsity := (options.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        yield f"sparsity_config={sparsity}"
    if transforms := options.get("transform_config"):
        yield f"transform_config={','.join(transforms.get('config_groups', transforms))}"


def _block(scheme: Options) -> tuple[int, int] | None:
    if block := scheme.get("weight_block_size") or scheme.get("block_structure"):
        rows, columns = map(int, block.split("x") if isinstance(block, str) else block)
    else:
        rows, columns = 1, int(scheme.get("group_size") or scheme.get("q_group_size") or -1)
    return (rows, columns) if min(rows, columns) > 0 else None
