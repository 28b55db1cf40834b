"""A model's tensors as llama.cpp's converter arranges them. Their names come from the `gguf` package's own map."""

import math

import gguf
import torch

_BY_NAME = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
_PAIRS_NEIGHBOURS = "llama", "granite", "granitemoe", "smollm3"
# From the names in a model of `transformers` to those that the map knows.
_RENAMED = {
    "block_sparse_moe.experts": "mlp.experts",
    "block_sparse_moe.router.weight": "mlp.gate.weight",
    "lm_head": "output",
    "dt_bias": "dt_proj.bias",
    "e_score_correction_bias": "e_score_correction.bias",
    "_proj_bias": "_proj.bias",
}
_UNMAPPED = {"router.scale": "ffn_gate_inp.scale", "router.per_expert_scale": "ffn_down_exps.scale"}


def is_from_one(model_type, name):
    """Whether it is a norm's scale that `transformers` holds as its distance from one."""
    is_norm = name.endswith("norm.weight") and "linear_attn" not in name
    return is_norm and model_type.startswith(("gemma2", "gemma3", "qwen3_5"))


def converted(model, architecture, split_latents=True):
    """Yields each tensor's name in the model, its name in the file, a view of it, and the order of that view's rows.

    The view's rows are those of the file, so that the model's weights can be rounded through it.
    """
    config = model.config
    if config.model_type == "llama":  # it may be labelled as any architecture
        architecture = "llama"
    names = gguf.get_tensor_name_map(_BY_NAME[architecture], config.num_hidden_layers)
    for key, tensor in model.state_dict().items():
        if key == "lm_head.weight" and config.tie_word_embeddings:
            continue
        name = key
        for ours, theirs in _RENAMED.items():
            name = name.replace(ours, theirs)
        if name.endswith(("experts.gate_up_proj", "experts.down_proj", "sinks", "layer_scalar")):
            name += ".weight"
        for part, view in _parts(config, name, tensor, split_latents):
            stored = names.get_name(part, try_suffixes=[".weight", ".bias"])
            if unmapped := _UNMAPPED.get(part.split(".", 3)[-1]):
                stored = f"blk.{part.split('.')[2]}.{unmapped}"
            yield key, stored, view, _order(config, architecture, part, len(view))


def _parts(config, name, tensor, split_latents):
    is_gpt_oss = config.model_type == "gpt_oss"
    if (tensor.ndim == 3 and is_gpt_oss) or (tensor.ndim == 2 and ".c_" in name):
        tensor = tensor.transpose(-1, -2)
    if "experts.gate_up_proj" in name and config.model_type != "gemma4_text":
        halves = (tensor[:, 0::2], tensor[:, 1::2]) if is_gpt_oss else tensor.chunk(2, 1)
        return [(name.replace("gate_up", part), half) for part, half in zip(("gate", "up"), halves, strict=True)]
    if "kv_b_proj" in name and split_latents:
        by_head = tensor.unflatten(0, (config.num_attention_heads, -1))
        keys, values = by_head.split([config.qk_nope_head_dim, config.v_head_dim], 1)
        return [(name.replace("kv_b", "k_b"), keys.transpose(1, 2)), (name.replace("kv_b", "v_b"), values)]
    return [(name, tensor.squeeze(1) if "conv1d" in name else tensor)]


def _order(config, architecture, name, count):
    rows = torch.arange(count)
    if architecture in _PAIRS_NEIGHBOURS and ("q_proj" in name or "k_proj" in name):
        head, feature = rows // (size := head_size(config)), rows % size
        return head * size + feature // 2 + feature % 2 * (size // 2)
    if "query_key_value" in name:
        return torch.argsort(rows // head_size(config) % 3, stable=True)
    if any(f"linear_attn.{part}" in name for part in ("in_proj", "conv1d", "A_log", "dt_proj")):
        has_keys = "qkv" in name or "conv1d" in name
        start = 2 * config.linear_num_key_heads * config.linear_key_head_dim * has_keys
        return torch.cat([rows[:start], start + value_order(config, count - start)])
    return rows


def value_order(config, count):
    """The delta net's value heads, by their places within their key heads."""
    heads = torch.arange(count) // (count // config.linear_num_value_heads)
    return torch.argsort(heads % (config.linear_num_value_heads // config.linear_num_key_heads), stable=True)


def rope_tensors(config):
    rope = getattr(config, "rope_parameters", None) or {}
    if "long_factor" in rope:
        return {f"rope_factors_{kind}.weight": rope[f"{kind}_factor"] for kind in ("long", "short")}
    if config.model_type == "gemma4_text":
        pairs = config.per_layer_config[config.num_hidden_layers - 1].head_dim // 2
        rotated = math.floor(pairs * rope["full_attention"]["partial_rotary_factor"])
        return {"rope_freqs.weight": [1.0] * rotated + [1e30] * (pairs - rotated)}
    return {}


def head_size(config):
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
