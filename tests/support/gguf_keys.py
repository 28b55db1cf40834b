"""A model's config as llama.cpp's converter writes it into a GGUF file."""

import math

import gguf

from tests.support.gguf_tensors import head_size

# By their names in a config.
_KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    **dict.fromkeys(["layer_norm_eps", "layer_norm_epsilon"], "attention.layer_norm_epsilon"),
    "sliding_window": "attention.sliding_window",
    "no_rope_layers": "attention.rope_pattern",
    "use_parallel_residual": "use_parallel_residual",
    **dict.fromkeys(["num_local_experts", "num_experts", "n_routed_experts"], "expert_count"),
    **dict.fromkeys(["num_experts_per_tok", "top_k_experts"], "expert_used_count"),
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "first_k_dense_replace": "leading_dense_block_count",
    "q_lora_rank": "attention.q_lora_rank",
    "kv_lora_rank": "attention.kv_lora_rank",
    "n_shared_experts": "expert_shared_count",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "routed_scaling_factor": "expert_weights_scale",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
}
_SCALING = {
    "rope_type": "type",
    "factor": "factor",
    "original_max_position_embeddings": "original_context_length",
    **{name: f"yarn_{name}" for name in ("beta_fast", "beta_slow", "truncate")},
}


def add_keys(writer, config):
    for key, value in _keys(config).items():
        add = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
        add.get(type(value), writer.add_array)(f"{writer.arch}.{key}", value)


def _keys(config):
    given = config.to_dict() | {name: getattr(config, name) for name in config.attribute_map}
    keys = {key: given[name] for name, key in _KEYS.items() if given.get(name) is not None}
    if head_dim := given.get("head_dim"):
        keys |= {"attention.key_length": head_dim, "attention.value_length": head_dim}
    ropes = given.get("rope_parameters") or {}
    if rope := ropes.get("full_attention", ropes):
        keys["rope.freq_base"] = rope["rope_theta"]
    if "sliding_attention" in ropes:
        keys["rope.freq_base_swa"] = ropes["sliding_attention"]["rope_theta"]
    if rope.get("rope_type") in ("linear", "yarn"):
        keys |= {f"rope.scaling.{key}": rope[name] for name, key in _SCALING.items() if name in rope}
    if "partial_rotary_factor" in ropes or config.model_type in ("llama", "mistral", "mixtral", "granite"):
        keys["rope.dimension_count"] = int(head_size(config) * rope.get("partial_rotary_factor", 1))
    if "no_rope_layers" in given:
        keys["attention.rope_pattern"] = list(map(bool, config.no_rope_layers))
    return keys | _own_keys(config)


def _own_keys(config):
    match config.model_type:
        case "gpt2":
            return {"feed_forward_length": 4 * config.n_embd}
        case "phi3":
            original = config.original_max_position_embeddings
            gain = math.sqrt(1 + math.log(config.max_position_embeddings / original, original))
            return {"rope.scaling.attn_factor": gain}
        case "qwen3_5_text" | "qwen3_5_moe_text":
            return {
                "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
                "attention.recurrent_layers": [kind == "linear_attention" for kind in config.layer_types],
                "full_attention_interval": 4,
                "rope.dimension_sections": [11, 11, 10, 0],
            }
        case "gemma4_text":
            layers = [config.per_layer_config[number] for number in range(config.num_hidden_layers)]
            readers, width = config.num_kv_shared_layers * config.use_double_wide_mlp, config.intermediate_size
            return {
                "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in config.layer_types],
                "attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
                "feed_forward_length": [width] * (len(layers) - readers) + [2 * width] * readers,
                **{
                    key + ending: layer.head_dim
                    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count")
                    for ending, layer in (("", layers[-1]), ("_swa", layers[0]))
                },
            }
        case "deepseek_v3":
            return {
                "attention.head_count_kv": 1,
                "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
                "attention.value_length": config.kv_lora_rank,
                "attention.key_length_mla": config.qk_head_dim,
                "attention.value_length_mla": config.v_head_dim,
                "rope.dimension_count": config.qk_rope_head_dim,
                "rope.scaling.yarn_log_multiplier": 0.1 * config.rope_parameters["mscale_all_dim"],
                "expert_gating_func": gguf.ExpertGatingFuncType.SIGMOID.value,
                "expert_weights_norm": config.norm_topk_prob,
            }
    return {}
