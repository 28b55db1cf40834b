"""Checkpoints as quantization tools write them, packed one Python integer at a time.

A packer takes a matrix and returns the tensors that stand for it, by the ends of their names, and the floats they mean.
"""

import json
from copy import deepcopy
from shutil import copytree

import torch
from safetensors.torch import save_file

from baton_common.checkpoint import Checkpoint
from baton_common.settings import Dtype, ModelSettings, Quantization
from model_engine.weights import WeightLoader

FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def weights_of(model, cache_dir, quantization=Quantization.NONE):
    return WeightLoader(Checkpoint(ModelSettings(str(model), cache_dir=cache_dir)), Dtype.AUTO, quantization)


def save_tensors(folder, tensors, description):
    """A checkpoint of just these tensors."""
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": description}))
    return folder


def save_quantized(model, original, folder, pack, description):
    """Packs each layer's matrices, and returns the model with the weights that they then stand for."""
    model, tensors = deepcopy(model), {}
    for name, parameter in model.named_parameters():
        if name.endswith("_proj.weight"):
            parts, parameter.data = pack(parameter.data)
            tensors |= {name.removesuffix("weight") + end: part.contiguous() for end, part in parts.items()}
        else:
            tensors[name] = parameter.data.bfloat16()
    save_file(tensors, copytree(original, folder) / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": description}))
    return model


def gptq(matrix, bits=4, group=32, symmetric=True, act_order=False, version=1):
    groups = _groups(matrix, group, act_order)
    codes, zeros, scales, values = _round(matrix, bits, groups, symmetric, torch.float16)
    if version == 1 and bits == 3:
        zeros = (zeros - 1) % 8
    packed_zeros = _words(zeros.T, bits, less=int(version == 1 and bits != 3))
    return {"qweight": _words(codes, bits).T, "qzeros": packed_zeros, "scales": scales.T, "g_idx": groups.int()}, values


def awq(matrix, group=32):
    codes, zeros, scales, values = _round(matrix, 4, _groups(matrix, group), False, torch.float16)
    order = [8 * word + place for word in range(len(matrix) // 8) for place in (0, 2, 4, 6, 1, 3, 5, 7)]
    return {"qweight": _words(codes[order].T, 4), "qzeros": _words(zeros[order].T, 4), "scales": scales.T}, values


def packed_integers(matrix, bits=4, group=32, symmetric=True, act_order=False):
    groups = _groups(matrix, group, act_order)
    codes, zeros, scales, values = _round(matrix, bits, groups, symmetric, torch.bfloat16)
    parts = {"weight_packed": _words(codes, bits), "weight_scale": scales, "weight_shape": torch.tensor(matrix.shape)}
    parts |= {} if symmetric else {"weight_zero_point": _words(zeros.T, bits).T}
    return parts | ({"weight_g_idx": groups.int()} if act_order else {}), values


def int8(matrix, symmetric=True):
    codes, zeros, scales, values = _round(matrix, 8, _groups(matrix, -1), symmetric, torch.bfloat16)
    parts = {"weight": (codes - 128).char(), "weight_scale": scales, "input_scale": torch.ones(1)}
    return parts | ({} if symmetric else {"weight_zero_point": (zeros - 128).char()}), values


def fp8(matrix, block=None, name="weight_scale", scale_type=torch.float32):
    """Without a block, the whole matrix has one scale."""
    height, width = block or matrix.shape
    codes, values = torch.empty(matrix.shape, dtype=torch.float8_e4m3fn), torch.empty(matrix.shape)
    scales = torch.empty(-(-len(matrix) // height), -(-matrix.shape[1] // width))
    for i, j in torch.ones_like(scales).nonzero().tolist():
        tile = slice(i * height, (i + 1) * height), slice(j * width, (j + 1) * width)
        scale = matrix[tile].abs().max() / 448 * (1 + (i + 2 * j) % 3)  # so that no scale passes for its neighbour
        scales[i, j] = scale if scale_type is torch.float32 else scale.log2().ceil().exp2()
        codes[tile] = (matrix[tile] / scales[i, j]).to(codes.dtype)
        values[tile] = codes[tile].float() * scales[i, j]
    stored = (scales.log2() + 127).byte() if scale_type is torch.uint8 else scales.to(scale_type)
    return {"weight": codes, name: stored if block else stored[0, 0], "input_scale": torch.ones(())}, values


def fp4(matrix, group=32):
    """MXFP4, or NVFP4 if the groups have 16 weights."""
    grouped = matrix.unflatten(1, (-1, group))
    wanted = grouped.abs().amax(2) / 6
    if group == 32:
        scales = wanted.log2().ceil().exp2()
        parts = {"weight_scale": (scales.log2() + 127).byte()}
    else:
        overall = 448 / wanted.max()
        parts = {"weight_scale": (wanted * overall).to(torch.float8_e4m3fn), "weight_global_scale": overall[None]}
        scales = parts["weight_scale"].float() / overall
    codes = ((grouped / scales[..., None])[..., None] - FP4_VALUES).abs().argmin(3)
    packed = (codes[..., 0::2] + 16 * codes[..., 1::2]).byte().flatten(1)
    return parts | {"weight_packed": packed}, (FP4_VALUES[codes] * scales[..., None]).flatten(1)


def _groups(matrix, size, act_order=False):
    groups = torch.arange(depth := matrix.shape[1]) // (depth if size == -1 else size)
    return groups[torch.randperm(depth, generator=torch.Generator().manual_seed(0))] if act_order else groups


def _round(matrix, bits, groups, symmetric, scale_type):
    """Unsigned codes, their zero points and scales as `[out, groups]`, and their values."""
    members = [matrix[:, groups == group] for group in range(groups.max() + 1)]
    low, high = (torch.stack([end(each, 1) for each in members], 1) for end in (torch.amin, torch.amax))
    low, high = (-high.maximum(-low), high.maximum(-low)) if symmetric else (low.clamp(max=0), high.clamp(min=0))
    scales = ((high - low) / (2**bits - 1)).to(scale_type)
    zeros = (
        torch.full(low.shape, 2 ** (bits - 1)) if symmetric else (-low / scales).round().clamp(0, 2**bits - 1).long()
    )
    codes = ((matrix / scales[:, groups]).round().long() + zeros[:, groups]).clamp(0, 2**bits - 1)
    return codes, zeros, scales, (codes - zeros[:, groups]) * scales[:, groups].float()


def _words(fields, bits, less=0):
    """Each row as one long number, cut into 32-bit words. `less` is taken from each field of each word."""
    count, ones = -(-fields.shape[1] * bits // 32), sum(less << place for place in range(0, 32, bits))
    numbers = [sum(field << bits * place for place, field in enumerate(row)) for row in fields.tolist()]
    return torch.tensor([[((number >> 32 * at) - ones) % 2**32 for at in range(count)] for number in numbers]).int()
