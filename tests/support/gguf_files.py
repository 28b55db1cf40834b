"""The small checkpoints as GGUF files."""

import json

import gguf
import numpy as np
import torch
from transformers import AutoModelForCausalLM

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


def load_random_model(folder, **options):
    """Its rows are whole blocks of the quantized types."""
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "rope_theta": 500.0}
    return AutoModelForCausalLM.from_pretrained(save_random_model(folder, **sizes | options), dtype=torch.float32)


def save_gguf(model, file, type_of=lambda name: Type.F16, architecture="llama", amend=lambda writer: None, **options):
    """Rounds the model's own weights to those of the file. With `split_max_tensors`, its parts get numbered names."""
    writer = gguf.GGUFWriter(file, architecture, **options)
    _add_sizes(writer, model.config)
    _add_vocabulary(writer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        kind = type_of(name) if parameter.ndim == 2 else Type.F32
        stored = (_random_blocks if kind in _STEPS else gguf.quantize)(parameter.data.numpy(), kind)
        parameter.data = torch.tensor(gguf.dequantize(stored, kind))
        if "q_proj" in name or "k_proj" in name:  # a feature is followed by the one with which it is rotated
            head, feature = np.divmod(np.arange(len(stored)), size := model.config.head_dim)
            stored = stored[head * size + feature // 2 + feature % 2 * (size // 2)]
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), stored, raw_dtype=kind)
    amend(writer)
    for write in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
        write()
    writer.close()
    return writer.format_shard_names(file)[0]


def _random_blocks(matrix, kind):
    """`gguf` reads these types but cannot write them. These have the matrix's shape and about its spread."""
    random = np.random.default_rng(matrix.view(np.uint32)[0, :4])
    weights, size_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (len(matrix), matrix.shape[1] // weights, size_bytes), np.uint8)
    steps = blocks[..., -2:] if kind is Type.Q6_K else blocks[..., : 2 * len(_STEPS[kind])]
    steps.view(np.float16)[:] = random.uniform(0.5, 1.5, (*blocks.shape[:2], 1)) * _STEPS[kind] * matrix.std()
    return blocks.reshape(len(matrix), -1)


def _add_sizes(writer, config):
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)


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
