"""A GGUF file's sizes and tensors, under the names that `transformers` gives them."""

from typing import Any

from gguf import ReaderTensor

from baton_common.errors import UnsupportedModel

_SIZES = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_OUTER_TENSORS = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_BLOCK_TENSORS = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_ROPE_DIVISORS = "rope_freqs.weight"  # of Llama 3.1 and later
_ROTATED_HEADS = {"attn_q": "num_attention_heads", "attn_k": "num_key_value_heads"}


def describe_model(metadata: dict[str, Any], parts: list[list[ReaderTensor]]) -> dict[str, Any]:
    """For a model that Baton's engine does not run, the config holds only the reason and what a master must know."""
    try:
        return _llama(metadata, parts)
    except UnsupportedModel as obstacle:
        architecture = metadata["general.architecture"]
        vocab_size, context = len(metadata["tokenizer.ggml.tokens"]), metadata[f"{architecture}.context_length"]
        sizes = {"vocab_size": vocab_size, "max_position_embeddings": context}
        return {"config": {"architecture": architecture, "obstacle": str(obstacle), **sizes}}


def _llama(metadata: dict[str, Any], parts: list[list[ReaderTensor]]) -> dict[str, Any]:
    if (architecture := metadata["general.architecture"]) != "llama":
        raise UnsupportedModel(f"its architecture is {architecture}, and Baton reads GGUF files of llama")
    config = _config(metadata)
    tensors = [(tensor, number) for number, part in enumerate(parts) for tensor in part]
    if divisors := next((tensor for tensor, _ in tensors if tensor.name == _ROPE_DIVISORS), None):
        config["rope_divisors"] = divisors.data.tolist()
    index = dict(_entry(tensor, number, config) for tensor, number in tensors if tensor.name != _ROPE_DIVISORS)
    config["vocab_size"] = index["model.embed_tokens.weight"]["shape"][0]
    config["tie_word_embeddings"] = "lm_head.weight" not in index
    return {"config": config, "tensors": index}


def _config(metadata: dict[str, Any]) -> dict[str, Any]:
    config = {name: metadata[f"llama.{key}"] for key, name in _SIZES.items()}
    heads = config["num_attention_heads"]
    head_dim = metadata.get("llama.attention.key_length", config["hidden_size"] // heads)
    supported: dict[str, list[Any]] = {
        "rope.dimension_count": [head_dim],
        "rope.scaling.type": ["none"],
        "rope.scaling.factor": [0, 1],
        "rope.scale_linear": [0, 1],
        "expert_count": [0],
    }
    for key, values in supported.items():
        if (value := metadata.get(f"llama.{key}", values[0])) not in values:
            raise UnsupportedModel(f"Baton does not implement {key}={value}")
    return config | {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "head_dim": head_dim,
        "num_key_value_heads": metadata.get("llama.attention.head_count_kv", heads),
        "rope_theta": metadata.get("llama.rope.freq_base", 10000.0),
        "bos_token_id": None,
        "eos_token_id": None,
    }


def _entry(tensor: ReaderTensor, file_number: int, config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """A tensor that the model would not use, such as a bias, would change its answers, so it is refused."""
    match tensor.name.split("."):
        case [part, "weight"] if part in _OUTER_TENSORS:
            name = _OUTER_TENSORS[part]
        case ["blk", layer, part, "weight"] if part in _BLOCK_TENSORS:
            name = f"model.layers.{layer}.{_BLOCK_TENSORS[part]}"
        case _:
            raise UnsupportedModel(f"Baton does not implement its tensor {tensor.name}")
    return f"{name}.weight", {
        "shape": tensor.shape[::-1].tolist(),
        "type": tensor.tensor_type.name,
        "file_number": file_number,
        "offset": tensor.data_offset,
        "size_bytes": tensor.n_bytes,
        "interleaved_heads": config[_ROTATED_HEADS[part]] if part in _ROTATED_HEADS else 0,
    }
