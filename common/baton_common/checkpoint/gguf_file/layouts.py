"""The tensors of each architecture: their names in a GGUF file and in `transformers`, and what the converter changed.

A layout lists exactly the tensors that the model uses with a given config.
"""

from collections.abc import Collection
from typing import Any, NamedTuple, TypeAlias

from baton_common.checkpoint.gguf_file.configs import FULL, LINEAR, LONG_ROPE, ROPE_DIVISORS, Config
from baton_common.checkpoint.gguf_file.index import Reordering, Target

# By the name in the file. A tensor without targets may be there or not, and is never loaded.
Layout: TypeAlias = dict[str, list[Target]]
Names: TypeAlias = dict[str, str]


class LayerFacts(NamedTuple):
    config: Config
    number: int
    stored: Collection[str]  # the names of its tensors, without the layer's prefix


_ATTENTION = {f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"}
_OUTPUT = {"attn_output": "self_attn.o_proj"}
_HEAD_NORMS = {f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"}
_PRE_NORMS = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
_RENAMED_PRE_NORMS = {"attn_norm": "input_layernorm", "post_attention_norm": "post_attention_layernorm"}
_POST_NORMS = {"post_attention_norm": "post_attention_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
_GEMMA_NORMS = _POST_NORMS | {"attn_norm": "input_layernorm", "ffn_norm": "pre_feedforward_layernorm"}
_GEMMA_4_EXPERT_NORMS = {
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
}
_GEMMA_4_INPUTS = {
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
_GEMMA_4_EMBEDDINGS = {
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_PHI_3 = {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj", "ffn_down": "mlp.down_proj"}
_GPT_2 = {
    "attn_norm": "ln_1",
    "attn_qkv": "attn.c_attn",
    "attn_output": "attn.c_proj",
    "ffn_norm": "ln_2",
    "ffn_up": "mlp.c_fc",
    "ffn_down": "mlp.c_proj",
}
_GPT_NEOX = {"attn_output": "attention.dense", "ffn_up": "mlp.dense_h_to_4h", "ffn_down": "mlp.dense_4h_to_h"}
_LATENTS = {"attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa", "attn_kv_a_norm": "self_attn.kv_a_layernorm"}
_LATENT_QUERIES = {
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
}
# Newer files have these matrices one above the other.
_DELTA_NET_JOINS = {
    "attn_qkv_gate.weight": ("attn_qkv.weight", "attn_gate.weight"),
    "ssm_beta_alpha.weight": ("ssm_beta.weight", "ssm_alpha.weight"),
}
_MLP_PARTS = "gate", "up", "down"


def outside_layers(config: Config) -> tuple[Layout, str]:
    """The tensors that belong to no layer, and the name of the list of layers."""
    kind, head = config["model_type"], {} if config["tie_word_embeddings"] else _modules({"output": "lm_head"})
    if kind == "gpt2":
        tables = _modules({"token_embd": "transformer.wte", "position_embd": "transformer.wpe"})
        return head | tables | _modules({"output_norm": "transformer.ln_f"}, biased=True), "transformer.h"
    if kind == "gpt_neox":
        norm = _modules({"output_norm": "gpt_neox.final_layer_norm"}, biased=True)
        return head | _modules({"token_embd": "gpt_neox.embed_in"}) | norm, "gpt_neox.layers"
    is_from_one = kind.startswith(("gemma2", "gemma3", "qwen3_5"))
    layout = head | _modules({"token_embd": "model.embed_tokens"})
    layout |= _modules({"output_norm": "model.norm"}, function="minus_one" if is_from_one else None)
    if config.get("hidden_size_per_layer_input"):
        layout |= _modules(_GEMMA_4_EMBEDDINGS)
    if "rope_divisors" in config or kind == "gemma4_text":  # the config has taken in these
        layout[ROPE_DIVISORS] = []
    if "long_factor" in config["rope_parameters"]:
        layout |= {name: [] for name in LONG_ROPE}
    return layout, "model.layers"


def llama(layer: LayerFacts) -> Layout:
    """In these files, RoPE pairs adjacent features of a head. In `transformers` it pairs the head's halves."""
    config = layer.config
    layout = _attention(config) | _modules(_PRE_NORMS)
    pairs = Reordering(config["head_dim"] // 2, 2)
    rotated = {stored: _ATTENTION[stored] for stored in ("attn_q", "attn_k")}
    layout |= _modules(rotated, biased="attn_q.bias" in layout, rows=pairs)
    if not (count := config.get("num_local_experts")):
        return layout | _mlp(biased=config.get("mlp_bias", False))
    router = "gate" if config["model_type"] == "mixtral" else "router"
    return layout | _experts(layer, count, "block_sparse_moe.", router)


def qwen2(layer: LayerFacts) -> Layout:
    return _attention(layer.config) | _modules(_PRE_NORMS) | _mlp()


def qwen3(layer: LayerFacts) -> Layout:
    config = layer.config
    mlp = _experts(layer, config["num_experts"]) if "num_experts" in config else _mlp()
    return _attention(config) | _modules(_PRE_NORMS | _HEAD_NORMS) | mlp


def qwen3_5(layer: LayerFacts) -> Layout:
    config = layer.config
    layout = _modules(_RENAMED_PRE_NORMS, function="minus_one")
    if config["layer_types"][layer.number] == LINEAR:
        layout |= _delta_net(config, layer.stored)
    else:
        layout |= _attention(config) | _modules(_HEAD_NORMS, function="minus_one")
    if "num_experts" not in config:
        return layout | _mlp()
    gate = _modules({"ffn_gate_inp_shexp": "mlp.shared_expert_gate"}, shape=(1, config["hidden_size"]))
    return layout | _experts(layer, config["num_experts"]) | _mlp("_shexp", "mlp.shared_expert") | gate


def olmo2(layer: LayerFacts) -> Layout:
    return _attention(layer.config) | _modules(_POST_NORMS | _HEAD_NORMS) | _mlp()


def phi3(layer: LayerFacts) -> Layout:
    return _modules(_PRE_NORMS | _OUTPUT | _PHI_3)


def gemma(layer: LayerFacts) -> Layout:
    norms = _GEMMA_NORMS if layer.config["model_type"] == "gemma2" else _GEMMA_NORMS | _HEAD_NORMS
    return _attention(layer.config) | _modules(norms, function="minus_one") | _mlp()


def gemma4(layer: LayerFacts) -> Layout:
    config = layer.config
    layout = _attention(config) | _modules(_GEMMA_NORMS | _HEAD_NORMS) | _mlp()
    layout["layer_output_scale.weight"] = [Target("layer_scalar")]
    if layer.number >= config["num_hidden_layers"] - config["num_kv_shared_layers"]:
        layout |= {f"attn_{part}.weight": [] for part in ("k", "k_norm", "v")}
    elif config["attention_k_eq_v"] and config["layer_types"][layer.number] == FULL:
        del layout["attn_v.weight"]
    if config["hidden_size_per_layer_input"]:
        layout |= _modules(_GEMMA_4_INPUTS)
    if "num_experts" in config:
        layout |= _experts(layer, config["num_experts"], "", "router.proj") | _modules(_GEMMA_4_EXPERT_NORMS)
        layout["ffn_gate_inp.scale"] = [Target("router.scale")]
        layout["ffn_down_exps.scale"] = [Target("router.per_expert_scale")]
    return layout


def gpt_oss(layer: LayerFacts) -> Layout:
    experts = _experts(layer, layer.config["num_local_experts"], router="router", biased=True)
    sinks = {"attn_sinks.weight": [Target("self_attn.sinks")]}
    return _attention(layer.config) | _modules(_RENAMED_PRE_NORMS) | experts | sinks


def deepseek_v3(layer: LayerFacts) -> Layout:
    config = layer.config
    queries = _LATENT_QUERIES if config["q_lora_rank"] else {"attn_q": "self_attn.q_proj"}
    layout = _modules(_PRE_NORMS | _OUTPUT | _LATENTS | queries)
    if "attn_kv_b.weight" in layer.stored:
        layout |= _modules({"attn_kv_b": "self_attn.kv_b_proj"})
    else:  # each head has a matrix for keys and one for values, just as the model multiplies by them
        maps = {f"attn_{part}_b": f"self_attn.{part}_b_proj.{{}}" for part in "kv"}
        layout |= _modules(maps, count=config["num_attention_heads"])
    if layer.number < config["first_k_dense_replace"]:
        return layout | _mlp()
    layout["exp_probs_b.bias"] = [Target("mlp.gate.e_score_correction_bias")]
    return layout | _experts(layer, config["n_routed_experts"]) | _mlp("_shexp", "mlp.shared_experts")


def gpt2(layer: LayerFacts) -> Layout:
    return _modules(_GPT_2, biased=True)


def gpt_neox(layer: LayerFacts) -> Layout:
    """The file has all the queries, then the keys and then the values. `transformers` has each head's three in turn."""
    heads = layer.config["num_attention_heads"]
    by_head = Reordering(3, heads, layer.config["hidden_size"] // heads)
    qkv = _modules({"attn_qkv": "attention.query_key_value"}, biased=True, rows=by_head)
    return _modules(_PRE_NORMS | _GPT_NEOX, biased=True) | qkv


def _modules(names: Names, *, biased: bool = False, count: int = 1, **changes: Any) -> Layout:
    """With a `count`, each tensor is a stack of that many, and each name has a place for the number."""
    return {
        f"{stored}.{kind}": [Target(f"{module.format(number)}.{kind}", **changes) for number in range(count)]
        for stored, module in names.items()
        for kind in (("weight", "bias") if biased else ("weight",))
    }


def _attention(config: Config) -> Layout:
    biased = config.get("attention_bias", False)
    qkv = _modules(_ATTENTION, biased=biased or config["model_type"] == "qwen2")
    return qkv | _modules(_OUTPUT, biased=biased)


def _mlp(ending: str = "", module: str = "mlp", *, biased: bool = False) -> Layout:
    return _modules({f"ffn_{part}{ending}": f"{module}.{part}_proj" for part in _MLP_PARTS}, biased=biased)


def _experts(layer: LayerFacts, count: int, prefix: str = "mlp.", router: str = "gate", biased: bool = False) -> Layout:
    layout = _modules({"ffn_gate_inp": prefix + router}, biased=biased)
    if "ffn_gate.0.weight" in layer.stored:  # Mixtral's first files have a tensor for each expert
        for number in range(count):
            layout |= _mlp(f".{number}", f"{prefix}experts.{number}", biased=biased)
        return layout
    stacks = {f"ffn_{part}_exps": f"{prefix}experts.{{}}.{part}_proj" for part in _MLP_PARTS}
    layout |= _modules(stacks, biased=biased, count=count)
    if "ffn_gate_up_exps.weight" in layer.stored:  # each expert's gate lies above its up
        del layout["ffn_gate_exps.weight"], layout["ffn_up_exps.weight"]
        names = [f"{prefix}experts.{number}.{part}_proj.weight" for number in range(count) for part in ("gate", "up")]
        layout["ffn_gate_up_exps.weight"] = [Target(name) for name in names]
    return layout


def _delta_net(config: Config, stored: Collection[str]) -> Layout:
    """`transformers` has the value heads of one key head together. The file has the first of each, then the second."""
    key_heads, value_dim = config["linear_num_key_heads"], config["linear_value_head_dim"]
    group, start = config["linear_num_value_heads"] // key_heads, 2 * key_heads * config["linear_key_head_dim"]
    heads = Reordering(group, key_heads)
    values = Reordering(group, key_heads, value_dim)
    width = group * key_heads * value_dim
    qkv, filters = values._replace(start=start), (start + width, 1, config["linear_conv_kernel_dim"])
    layout = {
        **_modules({"attn_qkv": "linear_attn.in_proj_qkv"}, rows=qkv, share=start + width),
        **_modules({"attn_gate": "linear_attn.in_proj_z"}, rows=values, share=width),
        **_modules({"ssm_alpha": "linear_attn.in_proj_a", "ssm_beta": "linear_attn.in_proj_b"}, rows=heads),
        **_modules({"ssm_conv1d": "linear_attn.conv1d"}, rows=qkv, shape=filters),
        **_modules({"ssm_norm": "linear_attn.norm"}),
        **_modules({"ssm_out": "linear_attn.out_proj"}, columns=values if min(group, key_heads) > 1 else None),
        "ssm_a": [Target("linear_attn.A_log", rows=heads, function="log_of_negative")],
        "ssm_dt.bias": [Target("linear_attn.dt_bias", rows=heads)],
    }
    for joined, parts in _DELTA_NET_JOINS.items():
        if joined in stored:
            layout[joined] = [target for part in parts for target in layout.pop(part)]
    return layout
