"""A small model of each architecture, with only such options as a GGUF file can hold. Rows are whole groups of 32."""

from copy import deepcopy

import torch
import transformers as hf

from tests.support.gguf_tensors import is_from_one
from tests.support.models import BOS, EOS, VOCAB_SIZE

_COMMON = {"vocab_size": VOCAB_SIZE, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None}
_COMMON |= {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 512}
_TEXT = {"intermediate_size": 96, "num_key_value_heads": 2, "rms_norm_eps": 0.01}
_ROPE = {"rope_type": "default", "rope_theta": 500.0}
_LINEAR = _ROPE | {"rope_type": "linear", "factor": 4.0}
_YARN = _LINEAR | {"rope_type": "yarn", "original_max_position_embeddings": 128}
_LONG_ROPE = _ROPE | {"rope_type": "longrope", "partial_rotary_factor": 0.75}
_LONG_ROPE |= {"short_factor": [1 + i / 10 for i in range(6)], "long_factor": [2.0 + i for i in range(6)]}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.15, "residual_multiplier": 0.6}
_GRANITE |= {"logits_scaling": 1.5}
_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 16, "head_dim": 32}
_DELTA |= {"linear_value_head_dim": 32, "layer_types": ["linear_attention", "full_attention"]}
_GEMMA = {"head_dim": 32, "sliding_window": 21, "final_logit_softcapping": 4.0}
_GEMMA_4 = _GEMMA | {"global_head_dim": 64, "layer_types": ["sliding_attention", "full_attention"]}
_LATENT = {"q_lora_rank": 32, "kv_lora_rank": 64, "qk_rope_head_dim": 8, "qk_nope_head_dim": 32, "v_head_dim": 16}
_LATENT |= {"num_key_value_heads": 4, "first_k_dense_replace": 1, "moe_intermediate_size": 32, "n_shared_experts": 2}
_LATENT |= {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3, "scoring_func": "sigmoid"}

# For each name, the architecture in the file, the `model_type` and the options.
_MODELS = {
    "llama": ("llama", "llama", {"attention_bias": True, "mlp_bias": True, "rope_parameters": _LINEAR}),
    "mistral": ("llama", "mistral", {"head_dim": 32, "sliding_window": None, "rope_parameters": _YARN}),
    "mixtral": ("llama", "mixtral", _EXPERTS),
    "qwen2": ("qwen2", "qwen2", {"rope_parameters": _YARN | {"beta_fast": 8.0, "beta_slow": 2.0}}),
    "qwen3": ("qwen3", "qwen3", {"head_dim": 32, "tie_word_embeddings": True, "rope_parameters": _ROPE}),
    "qwen3moe": ("qwen3moe", "qwen3_moe", _QWEN_EXPERTS | {"norm_topk_prob": True}),
    "qwen35": ("qwen35", "qwen3_5_text", _DELTA),
    "qwen35moe": ("qwen35moe", "qwen3_5_moe_text", _DELTA | _QWEN_EXPERTS | {"shared_expert_intermediate_size": 64}),
    "gpt2": ("gpt2", "gpt2", {"layer_norm_epsilon": 0.01}),
    "gptneox": ("gptneox", "gpt_neox", {"intermediate_size": 96, "layer_norm_eps": 0.01}),
    "granite": ("granite", "granite", _GRANITE | {"mlp_bias": True}),
    "granitemoe": ("granitemoe", "granitemoe", _GRANITE | _EXPERTS),
    "olmo2": ("olmo2", "olmo2", {}),
    "phi3": (
        "phi3",
        "phi3",
        {"original_max_position_embeddings": 160, "sliding_window": 50, "rope_parameters": _LONG_ROPE},
    ),
    "smollm3": ("smollm3", "smollm3", {"num_hidden_layers": 4}),
    "gemma2": ("gemma2", "gemma2", _GEMMA | {"query_pre_attn_scalar": 32, "attn_logit_softcapping": 2.0}),
    "gemma3": (
        "gemma3",
        "gemma3_text",
        _GEMMA
        | {"num_hidden_layers": 6, "query_pre_attn_scalar": 32}
        | {"rope_parameters": {"full_attention": _LINEAR, "sliding_attention": _ROPE | {"rope_theta": 90.0}}},
    ),
    "gemma4": (
        "gemma4",
        "gemma4_text",
        _GEMMA_4
        | {"num_hidden_layers": 4, "layer_types": _GEMMA_4["layer_types"] * 2, "num_kv_shared_layers": 2}
        | {"use_double_wide_mlp": True, "hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCAB_SIZE},
    ),
    "gemma4-moe": (
        "gemma4",
        "gemma4_text",
        _GEMMA_4
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    ),
    "gpt-oss": (
        "gpt-oss",
        "gpt_oss",
        _EXPERTS | {"head_dim": 32, "sliding_window": 21, "rope_parameters": _YARN | {"truncate": False}},
    ),
    "deepseek2": (
        "deepseek2",
        "deepseek_v3",
        _LATENT | {"routed_scaling_factor": 1.5, "rope_parameters": _YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}},
    ),
}
ARCHITECTURES = {name: architecture for name, (architecture, _, _) in _MODELS.items()}


def random_model(name, **changes):
    """Every tensor is large enough that a mistake in reading it would show."""
    _, kind, options = _MODELS[name]
    options = _COMMON | ({} if kind in ("gpt2", "gpt_neox") else _TEXT) | options | changes
    torch.manual_seed(1)  # with this one, no router has a tie that rounding would decide
    model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(kind, **deepcopy(options)))
    for key, tensor in model.state_dict().items():
        if key.endswith("A_log"):
            tensor.uniform_(-4, 0)  # or the state would forget at once
        elif tensor.ndim == 1:
            is_scale = key.endswith(("weight", "scale", "scalar")) and not is_from_one(kind, key)
            tensor.uniform_(-0.5, 0.5).add_(is_scale)
            if kind == "gemma4_text" and "q_norm" in key:
                tensor /= 4  # its scores have no other scale
        else:
            is_table = any(word in key for word in ("embed_tokens", "embed_in", "wte", "wpe"))
            tensor.normal_(0, 0.15 if is_table else 1.2 / tensor.shape[-1] ** 0.5)
    return model.eval()
