"""The small checkpoints as GGUF files."""

import json

import gguf
import numpy as np
import torch
from transformers import AutoModelForCausalLM

from tests.support.gguf_keys import add_keys
from tests.support.gguf_tensors import converted, is_from_one, rope_tensors, value_order
from tests.support.models import BOS, CHAT_TEMPLATE, EOS, byte_tokenizer, save_random_model

Type = gguf.GGMLQuantizationType
K_QUANTS = Type.Q4_K, Type.Q5_K, Type.Q6_K
GROUPS_OF_32 = Type.Q8_0, Type.Q5_0, Type.Q4_0, Type.MXFP4, Type.IQ4_NL
_STEPS = {
    Type.Q4_K: [1 / 250, 7.5 / 250],
    Type.Q5_K: [1 / 500, 15.5 / 500],
    Type.Q6_K: [1 / 1400],
    Type.IQ4_NL: [1 / 70],
}
_JOINED = {"attn_qkv": ("attn_gate", "attn_qkv_gate"), "ssm_beta": ("ssm_alpha", "ssm_beta_alpha")}


def load_random_model(folder, **options):
    """Its rows are whole blocks of the quantized types."""
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "rope_theta": 500.0}
    return AutoModelForCausalLM.from_pretrained(save_random_model(folder, **sizes | options), dtype=torch.float32)


def save_gguf(
    model, file, type_of=lambda name: Type.F16, architecture="llama", amend=lambda writer: None, older=False, **options
):
    """Rounds the model's own weights to those of the file. With `split_max_tensors`, its parts get numbered names.

    An `older` file has a tensor for each of Mixtral's experts, DeepSeek's keys and values in one matrix, and the input
    matrices of Qwen3.5's delta net apart.
    """
    writer, config = gguf.GGUFWriter(file, architecture, **options), model.config
    add_keys(writer, config)
    _add_vocabulary(writer)
    tensors = {name: (np.array(values, np.float32), Type.F32) for name, values in rope_tensors(config).items()}
    for name, stored, view, rows in converted(model, architecture, split_latents=not older):
        if view.ndim == 1 or any(word in stored for word in ("bias", "conv1d", "ffn_gate_inp", "position")):
            values = -view.exp() if "A_log" in name else view + is_from_one(config.model_type, name)
            tensors[stored] = values[rows].numpy(), Type.F32
            continue
        kind, columns = type_of(name), value_order(config, view.shape[1]) if "ssm_out" in stored else slice(None)
        data = (_random_blocks if kind in _STEPS else gguf.quantize)(view[..., columns].contiguous().numpy(), kind)
        view[..., columns] = torch.tensor(gguf.dequantize(data, kind))
        tensors[stored] = data[rows.numpy()], kind
    for name, (data, kind) in _regrouped(tensors, architecture, older).items():
        writer.add_tensor(name, data, raw_dtype=kind)
    amend(writer)
    for write in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
        write()
    writer.close()
    return writer.format_shard_names(file)[0]


def _regrouped(tensors, architecture, older):
    for name, (data, kind) in list(tensors.items()):
        layer, _, part = name.removesuffix(".weight").rpartition(".")
        if architecture == "llama" and older and part.endswith("_exps"):
            del tensors[name]
            tensors |= {name.replace("_exps", f".{number}"): (each, kind) for number, each in enumerate(data)}
        elif architecture == "qwen35" and not older and part in _JOINED:
            lower, joined = (f"{layer}.{each}.weight" for each in _JOINED[part])
            tensors[joined] = np.concatenate([tensors.pop(name)[0], tensors.pop(lower)[0]]), kind
    return tensors


def _random_blocks(matrix, kind):
    """`gguf` reads these types but cannot write them. These have the matrix's shape and about its spread."""
    random = np.random.default_rng(matrix.view(np.uint32).ravel()[:4])
    weights, size_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (*matrix.shape[:-1], matrix.shape[-1] // weights, size_bytes), np.uint8)
    steps = blocks[..., -2:] if kind is Type.Q6_K else blocks[..., : 2 * len(_STEPS[kind])]
    steps.view(np.float16)[:] = random.uniform(0.5, 1.5, (*blocks.shape[:-1], 1)) * _STEPS[kind] * matrix.std()
    return blocks.reshape(*matrix.shape[:-1], -1)


def _add_vocabulary(writer):
    """The last two bytes, which no text has, make room for one merge and a token that ends a turn."""
    ids = json.loads(byte_tokenizer().to_str())["model"]["vocab"]
    tokens = sorted(ids, key=ids.get)
    tokens[254:256] = "hi", "<|eot|>"
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.NORMAL] * 255 + [gguf.TokenType.CONTROL] * 3)
    writer.add_token_merges(["h i"])
    writer.add_bos_token_id(BOS)
    writer.add_eos_token_id(EOS)
    writer.add_eot_token_id(255)
    writer.add_add_bos_token(True)
    writer.add_chat_template(CHAT_TEMPLATE)
