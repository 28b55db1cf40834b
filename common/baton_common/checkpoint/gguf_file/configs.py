"""The `transformers` config of each architecture, from a GGUF file's keys and from which tensors it has.

The converter leaves out some of a config, and llama.cpp then assumes the values of the published models. So do these.
"""

import math
from collections.abc import Mapping
from typing import Any, TypeAlias

from gguf import ExpertGatingFuncType, ReaderTensor

from baton_common.checkpoint.gguf_file.keys import ModelKeys, refusal
from baton_common.errors import UnsupportedModel

Config: TypeAlias = dict[str, Any]
Tensors: TypeAlias = Mapping[str, ReaderTensor]

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
ROPE_DIVISORS = "rope_freqs.weight"
LONG_ROPE = {"rope_factors_short.weight": "short_factor", "rope_factors_long.weight": "long_factor"}

_EMBEDDING = "token_embd.weight"
_SIZES = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
}
_EXPERTS = {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"}
_QWEN_EXPERTS = _EXPERTS | {"expert_count": "num_experts", "expert_feed_forward_length": "moe_intermediate_size"}
_DELTA_NET = {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_DEEPSEEK = _EXPERTS | {
    "expert_count": "n_routed_experts",
    "expert_shared_count": "n_shared_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "feed_forward_length": "intermediate_size",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.dimension_count": "qk_rope_head_dim",
}
_MAX_STACKED = 4096  # heads or experts, each of which may have its own entries in the index
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3_text": 62}


def llama(keys: ModelKeys, tensors: Tensors) -> Config:
    config = _like_llama("llama", keys, tensors)
    if ROPE_DIVISORS in tensors:  # the RoPE scaling of Llama 3.1 and later
        config["rope_divisors"] = tensors[ROPE_DIVISORS].data.tolist()
    if keys.get("expert_count", 0):
        return config | keys.renamed(_EXPERTS) | {"model_type": "mixtral", "attention_bias": False}
    if "blk.0.attn_q.bias" in tensors and not config["attention_bias"]:
        return config | {"model_type": "qwen2"}
    return config | _mlp_bias(tensors)


def granite(keys: ModelKeys, tensors: Tensors) -> Config:
    config = _like_llama("granite", keys, tensors)
    keys.require("rope.scaling.finetuned", True)  # in this architecture, it says whether there is RoPE at all
    config |= {
        "logits_scaling": keys.get("logit_scale"),
        "embedding_multiplier": keys.get("embedding_scale", 0) or 1.0,
        "residual_multiplier": keys.get("residual_scale", 0) or 1.0,
        "attention_multiplier": keys.get("attention.scale", 0) or config["head_dim"] ** -0.5,
    }
    if keys.get("expert_count", 0):
        return config | keys.renamed(_EXPERTS) | {"model_type": "granitemoe"}
    return config | _mlp_bias(tensors)


def smollm3(keys: ModelKeys, tensors: Tensors) -> Config:
    config = _like_llama("smollm3", keys, tensors) | _mlp_bias(tensors)
    has_rope = _pattern(keys, "attention.rope_pattern", config, 4)
    return config | {"no_rope_layers": [int(each) for each in has_rope]}


def olmo2(keys: ModelKeys, tensors: Tensors) -> Config:
    return _like_llama("olmo2", keys, tensors)


def qwen2(keys: ModelKeys, tensors: Tensors) -> Config:
    keys.get("use_parallel_residual", None)  # Qwen1.5's files have it by mistake, and llama.cpp ignores it
    return _like_llama("qwen2", keys, tensors) | {"attention_bias": False}


def qwen3(keys: ModelKeys, tensors: Tensors) -> Config:
    return _like_llama("qwen3", keys, tensors)


def qwen3_moe(keys: ModelKeys, tensors: Tensors) -> Config:
    return _like_llama("qwen3_moe", keys, tensors) | keys.renamed(_QWEN_EXPERTS) | {"norm_topk_prob": True}


def qwen3_5(keys: ModelKeys, tensors: Tensors) -> Config:
    config = _grouped_query("qwen3_5_text", keys, tensors, partial_rope=True) | keys.renamed(_DELTA_NET)
    is_linear = _pattern(keys, "attention.recurrent_layers", config, keys.get("full_attention_interval", 4))
    config["layer_types"] = [LINEAR if each else FULL for each in is_linear]
    config["linear_value_head_dim"] = keys.get("ssm.inner_size") // config["linear_num_value_heads"]
    if not keys.get("expert_count", 0):
        return config | {"intermediate_size": keys.get("feed_forward_length")}
    sizes = _QWEN_EXPERTS | {"expert_shared_feed_forward_length": "shared_expert_intermediate_size"}
    return config | keys.renamed(sizes) | {"model_type": "qwen3_5_moe_text"}


def phi3(keys: ModelKeys, tensors: Tensors) -> Config:
    config = _like_llama("phi3", keys, tensors, partial_rope=True)
    original = keys.get("rope.scaling.original_context_length", config["max_position_embeddings"])
    if LONG_ROPE.keys() <= tensors.keys():
        if (kind := config["rope_parameters"]["rope_type"]) != "default":
            raise refusal("rope.scaling.type", kind)
        config["rope_parameters"] |= {name: tensors[stored].data.tolist() for stored, name in LONG_ROPE.items()} | {
            "rope_type": "longrope",
            "factor": config["max_position_embeddings"] / original,
            "attention_factor": keys.get("rope.scaling.attn_factor", 1.0),
        }
    window = keys.get("attention.sliding_window", 0) or None
    return config | {"original_max_position_embeddings": original, "sliding_window": window}


def gemma2(keys: ModelKeys, tensors: Tensors) -> Config:
    config = _gemma("gemma2", keys, tensors)
    config |= _windows(keys, config, keys.get("attention.sliding_window", 4096), 2)
    keys.require("rope.freq_base_swa", config["rope_parameters"]["rope_theta"])
    return config | {
        "attn_logit_softcapping": keys.get("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": keys.get("final_logit_softcapping", 30.0),
    }


def gemma3(keys: ModelKeys, tensors: Tensors) -> Config:
    config = _gemma("gemma3_text", keys, tensors)
    config |= _windows(keys, config, keys.get("attention.sliding_window", 0), 6)
    return config | {
        "rope_parameters": {FULL: config["rope_parameters"], SLIDING: _sliding_rope(keys)},
        "final_logit_softcapping": keys.get("final_logit_softcapping", 0) or None,
    }


def gemma4(keys: ModelKeys, tensors: Tensors) -> Config:
    config = _sizes("gemma4_text", keys, tensors)
    config |= _windows(keys, config, keys.get("attention.sliding_window"), 6)
    count, kinds = config["num_hidden_layers"], config["layer_types"]
    if kinds[-1] != FULL:
        raise refusal("attention.sliding_window_pattern", keys.raw("attention.sliding_window_pattern", 6))
    kv_heads = keys.per_layer("attention.head_count_kv", count, config["num_attention_heads"])
    widths, head_dims = keys.per_layer("feed_forward_length", count), {}
    for kind, ending in (FULL, ""), (SLIDING, "_swa"):
        head_dims[kind] = keys.get(f"attention.key_length{ending}")
        keys.require(f"attention.value_length{ending}", head_dims[kind])
        keys.require(f"rope.dimension_count{ending}", head_dims[kind])
    # The features that a full layer does not rotate have a huge divisor.
    divisors = tensors[ROPE_DIVISORS].data.tolist() if ROPE_DIVISORS in tensors else [1] * (head_dims[FULL] // 2)
    if (rest := divisors[divisors.count(1) :]) and min(rest) < 1e20:
        raise refusal(ROPE_DIVISORS, min(rest))
    rotated = _share(2 * divisors.count(1), head_dims[FULL])
    rope = {"rope_type": "proportional", "rope_theta": keys.get("rope.freq_base"), "partial_rotary_factor": rotated}
    if keys.get("expert_count", 0):
        config |= keys.renamed(_QWEN_EXPERTS | {"expert_used_count": "top_k_experts"}) | {"enable_moe_block": True}
    return config | {
        "head_dim": head_dims[SLIDING],
        "num_key_value_heads": kv_heads[0],
        "per_layer_config": {
            number: {"head_dim": head_dims[kind], "num_key_value_heads": kv_heads[number]}
            for number, kind in enumerate(kinds)
        },
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "attention_k_eq_v": f"blk.{kinds.index(FULL)}.attn_v.weight" not in tensors,
        "num_kv_shared_layers": keys.get("attention.shared_kv_layers", 0),
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon"),
        "rope_parameters": {FULL: rope, SLIDING: _sliding_rope(keys)},
        "final_logit_softcapping": keys.get("final_logit_softcapping", 0) or None,
    }


def gpt_oss(keys: ModelKeys, tensors: Tensors) -> Config:
    config = _like_llama("gpt_oss", keys, tensors) | keys.renamed(_EXPERTS)
    rope = config["rope_parameters"]
    keys.require("rope.freq_base_swa", rope["rope_theta"])
    if rope["rope_type"] == "yarn":
        rope["truncate"] = keys.get("rope.scaling.yarn_truncate", False)
    return config | _windows(keys, config, keys.get("attention.sliding_window"), 2)


def deepseek_v3(keys: ModelKeys, tensors: Tensors) -> Config:
    if (gating := keys.get("expert_gating_func", ExpertGatingFuncType.SOFTMAX.value)) != ExpertGatingFuncType.SIGMOID:
        raise refusal("expert_gating_func", gating)  # as in DeepSeek-V2
    config = _sizes("deepseek_v3", keys, tensors) | keys.renamed(_DEEPSEEK)
    keys.require("attention.head_count_kv", config["num_attention_heads"], 1)
    # In newer files, the plain keys give the size of the cached latent.
    key_dim, value_dim = (
        keys.get(f"attention.{part}_length_mla", keys.get(f"attention.{part}_length")) for part in ("key", "value")
    )
    if (rope := _rope(keys))["rope_type"] == "yarn":
        rope |= dict.fromkeys(["mscale", "mscale_all_dim"], 10 * keys.get("rope.scaling.yarn_log_multiplier"))
    return config | {
        "num_key_value_heads": config["num_attention_heads"],
        "qk_nope_head_dim": key_dim - config["qk_rope_head_dim"],
        "v_head_dim": value_dim,
        "q_lora_rank": keys.get("attention.q_lora_rank", 0) or None,
        "first_k_dense_replace": keys.get("leading_dense_block_count", 0),
        "n_group": keys.get("expert_group_count", 0) or 1,
        "topk_group": keys.get("expert_group_used_count", 0) or 1,
        "routed_scaling_factor": keys.get("expert_weights_scale", 0) or 1.0,
        "norm_topk_prob": keys.get("expert_weights_norm", False),
        "rope_parameters": rope,
    }


def gpt2(keys: ModelKeys, tensors: Tensors) -> Config:
    config = _sizes("gpt2", keys, tensors)
    keys.require("attention.head_count_kv", config["num_attention_heads"])
    own = keys.renamed({"feed_forward_length": "n_inner", "attention.layer_norm_epsilon": "layer_norm_epsilon"})
    # To transpose them back, as GPT-2's own checkpoints have them, would cut through a quantized matrix's blocks.
    return config | own | {"matrices_are_transposed": False}


def gpt_neox(keys: ModelKeys, tensors: Tensors) -> Config:
    config = _sizes("gpt_neox", keys, tensors)
    keys.require("attention.head_count_kv", config["num_attention_heads"])
    rotated = _share(keys.get("rope.dimension_count"), config["hidden_size"] // config["num_attention_heads"])
    return config | {
        "intermediate_size": keys.get("feed_forward_length"),
        "layer_norm_eps": keys.get("attention.layer_norm_epsilon"),
        "use_parallel_residual": keys.get("use_parallel_residual"),
        "rope_parameters": _rope(keys) | {"partial_rotary_factor": rotated},
    }


def _sizes(model_type: str, keys: ModelKeys, tensors: Tensors) -> Config:
    keys.require("attention.causal", True)
    keys.require("pooling_type", 0)  # or it is a model of embeddings
    for key, least in ("attention.head_count", 1), ("expert_count", 0):
        if not least <= (count := keys.get(key, least)) <= _MAX_STACKED:
            raise refusal(key, count)
    if _EMBEDDING not in tensors:
        raise UnsupportedModel(f"it has no tensor {_EMBEDDING}")
    return keys.renamed(_SIZES) | {
        "model_type": model_type,
        "num_hidden_layers": keys.get("block_count") - keys.get("nextn_predict_layers", 0),
        "vocab_size": int(tensors[_EMBEDDING].shape[-1]),
        "tie_word_embeddings": "output.weight" not in tensors,
        **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"]),
    }


def _grouped_query(model_type: str, keys: ModelKeys, tensors: Tensors, *, partial_rope: bool = False) -> Config:
    config = _sizes(model_type, keys, tensors)
    head_dim = keys.get("attention.key_length", config["hidden_size"] // config["num_attention_heads"])
    keys.require("attention.value_length", head_dim)
    rotated = (keys.get if partial_rope else keys.require)("rope.dimension_count", head_dim)
    share = {"partial_rotary_factor": _share(rotated, head_dim)} if partial_rope else {}
    return config | {
        "head_dim": head_dim,
        "num_key_value_heads": keys.get("attention.head_count_kv", config["num_attention_heads"]),
        "attention_bias": any(name.endswith(".attn_output.bias") for name in tensors),
        "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(keys) | share,
    }


def _like_llama(model_type: str, keys: ModelKeys, tensors: Tensors, *, partial_rope: bool = False) -> Config:
    config = _grouped_query(model_type, keys, tensors, partial_rope=partial_rope)
    return config | {"intermediate_size": keys.get("feed_forward_length")}


def _mlp_bias(tensors: Tensors) -> Config:
    return {"mlp_bias": "blk.0.ffn_up.bias" in tensors}


def _gemma(model_type: str, keys: ModelKeys, tensors: Tensors) -> Config:
    """No key has the scale of the scores, which is unusual in the largest model. llama.cpp knows it by its depth."""
    config = _like_llama(model_type, keys, tensors)
    is_27b = config["num_hidden_layers"] == _GEMMA_27B_LAYERS[model_type]
    scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    return config | {"query_pre_attn_scalar": scalar}


def _windows(keys: ModelKeys, config: Config, window: int, period: int) -> Config:
    is_sliding = _pattern(keys, "attention.sliding_window_pattern", config, period)
    kinds = [SLIDING if each and window else FULL for each in is_sliding]
    return {"layer_types": kinds, "sliding_window": window or config["max_position_embeddings"]}


def _pattern(keys: ModelKeys, key: str, config: Config, period: int) -> list[bool]:
    """A flag for each layer. The file has a list, or else the flag is set in all but the last layer of each period."""
    count = config["num_hidden_layers"]
    if isinstance(given := keys.raw(key, period), list):
        return keys.per_layer(key, count)
    return [not given or (number + 1) % given > 0 for number in range(count)]


def _rope(keys: ModelKeys) -> Config:
    kind = keys.require("rope.scaling.type", "linear", "none", "yarn")
    factor = keys.get("rope.scaling.factor", keys.get("rope.scale_linear", 0))
    rope = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base", 10000.0)}
    if kind == "yarn":
        keys.require("rope.scaling.yarn_ext_factor", 1)
        rope |= {
            "original_max_position_embeddings": keys.get(
                "rope.scaling.original_context_length", keys.get("context_length")
            ),
            "beta_fast": keys.get("rope.scaling.yarn_beta_fast", 32.0),
            "beta_slow": keys.get("rope.scaling.yarn_beta_slow", 1.0),
            "truncate": keys.get("rope.scaling.yarn_truncate", True),
        }
    elif kind == "none" or factor in (0, 1):
        return rope
    return rope | {"rope_type": kind, "factor": factor or 1.0}


def _sliding_rope(keys: ModelKeys) -> Config:
    return {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", 10000.0)}


def _share(features: int, head_dim: int) -> float:
    """It is rounded up, since its product with the head's size will be rounded down."""
    return min(1.0, math.nextafter(features / head_dim, math.inf))
