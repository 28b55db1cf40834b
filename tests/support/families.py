"""A small checkpoint of each family, saved by `transformers`. Hardly any size is a multiple of a vector's."""

from copy import deepcopy

import torch
import transformers as hf

from tests.support import vision
from tests.support.models import BOS, EOS, VOCAB_SIZE, byte_tokenizer, save

CONV_WIDTH = 4
TILE_SIDE, TILE_TOKENS = 68, 16
_GRID = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
_MEDIA_TOKENS = ["<image>", "<|AUDIO|>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *_GRID]
IMAGE, AUDIO = VOCAB_SIZE, VOCAB_SIZE + 1
# As SmolVLM's first template did, it drops a content that is a plain string.
_MEDIA_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{% for part in m.content %}"
    "{{ {'image': '<image>', 'audio': '[<|AUDIO|>]'}.get(part.type, part.text) }}{% endfor %}{% endfor %}"
)

_IDS = {"vocab_size": VOCAB_SIZE, "bos_token_id": BOS, "eos_token_id": EOS}
_TEXT = {"hidden_size": 72, "intermediate_size": 100, "num_hidden_layers": 3, "max_position_embeddings": 4096, **_IDS}
_TEXT |= {"num_attention_heads": 6, "num_key_value_heads": 2}
_MEDIA_TEXT = _TEXT | {"vocab_size": VOCAB_SIZE + len(_MEDIA_TOKENS)}
_DELTA = {"linear_num_key_heads": 3, "linear_num_value_heads": 6, "linear_key_head_dim": 20}
_DELTA |= {"linear_value_head_dim": 18, "linear_conv_kernel_dim": CONV_WIDTH, "head_dim": 40}
_DELTA |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}


def _stretched(kind, **options):
    return {"rope_type": kind, "rope_theta": 1e4, "factor": 8.0, **options}


def _llama_3():
    rope = _stretched("llama3", low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=512)
    return hf.LlamaForCausalLM(hf.LlamaConfig(**_TEXT, rope_parameters=rope, tie_word_embeddings=True))


def _qwen2():
    rope = _stretched("yarn", original_max_position_embeddings=512)
    windows = {"use_sliding_window": True, "sliding_window": 50, "max_window_layers": 2}
    return hf.Qwen2ForCausalLM(hf.Qwen2Config(**_TEXT, **windows, rope_parameters=rope))


def _qwen3_5():
    """In the layout that is published, with a vision tower."""
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 72}
    text = _TEXT | _DELTA | {"tie_word_embeddings": True}
    config = hf.Qwen3_5Config(text_config=text, vision_config=vision, tie_word_embeddings=True)
    return hf.Qwen3_5ForConditionalGeneration(config)


def _smolvlm(config=hf.Idefics3Config, model=hf.Idefics3ForConditionalGeneration):
    vision = {"hidden_size": 54, "intermediate_size": 70, "num_hidden_layers": 2, "num_attention_heads": 3}
    vision |= {"image_size": TILE_SIDE, "patch_size": 8}
    text = _MEDIA_TEXT | {"model_type": "llama"}
    return model(
        config(text_config=text, vision_config=vision, image_token_id=IMAGE, scale_factor=2, pad_token_id=None)
    )


def _qwen2_audio():
    audio = {"d_model": 54, "encoder_ffn_dim": 70, "encoder_layers": 2, "encoder_attention_heads": 3}
    audio |= {"num_mel_bins": 20, "max_source_positions": 150}
    config = hf.Qwen2AudioConfig(text_config=_MEDIA_TEXT, audio_config=audio, audio_token_index=AUDIO)
    return hf.Qwen2AudioForConditionalGeneration(config)


def _causal(kind, **options):
    return lambda: hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(kind, **_TEXT | options))


def _seeing(kind, text, tower, **options):
    def create():
        parts = {"text_config": _TEXT | {"vocab_size": vision.VOCAB_SIZE} | text, "vision_config": tower}
        config = hf.AutoConfig.for_model(kind, **deepcopy(parts), **vision.token_ids(kind), **options)
        return hf.AutoModelForImageTextToText.from_config(config)

    return create


_ALTERNATING = {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"], "sliding_window": 21}
_GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.15,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 44}
_GEMMA = {"head_dim": 20, "query_pre_attn_scalar": 30, "final_logit_softcapping": 4.0, **_ALTERNATING}
_GEMMA_4 = {"head_dim": 16, "global_head_dim": 40, "sliding_window": 21, "final_logit_softcapping": 4.0}
_GEMMA_4 |= {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "full_attention"] * 3}
_GEMMA_4_SHORT = _GEMMA_4 | {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
_M_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_interleaved": True, "mrope_section": [5, 3, 2]}
_QWEN_VL = {"head_dim": 20, "rope_parameters": _M_ROPE}
_QWEN_3_5_VL = _DELTA | {"rope_parameters": _M_ROPE | {"partial_rotary_factor": 0.5}}
_LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75}
_LONG_ROPE |= {"short_factor": [1 + i / 10 for i in range(6)], "long_factor": [2.0 + i for i in range(6)]}
SHORT_CONTEXT = 160
_LATENT = {"q_lora_rank": 28, "kv_lora_rank": 32, "qk_rope_head_dim": 10, "qk_nope_head_dim": 14, "v_head_dim": 18}
_LATENT |= {"num_key_value_heads": 6, "first_k_dense_replace": 1, "moe_intermediate_size": 44, "n_shared_experts": 2}
_LATENT |= {
    "n_routed_experts": 12,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "routed_scaling_factor": 1.5,
}

_MODELS = {
    "deepseek-v3": _causal(
        "deepseek_v3",
        **_LATENT,
        rope_parameters=_stretched("yarn", original_max_position_embeddings=512, mscale=1.3, mscale_all_dim=0.7),
    ),
    "gemma2": _causal("gemma2", **_GEMMA, attn_logit_softcapping=2.0),
    "gemma3": _causal("gemma3_text", **_GEMMA, rope_scaling={"rope_type": "linear", "factor": 8.0}),
    "gemma4": _causal(
        "gemma4_text",
        **_GEMMA_4,
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
        hidden_size_per_layer_input=12,
        vocab_size_per_layer_input=VOCAB_SIZE,
    ),
    "gemma4-moe": _causal(
        "gemma4_text",
        **_GEMMA_4 | {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]},
        hidden_size_per_layer_input=0,
        attention_k_eq_v=True,
        num_global_key_value_heads=1,
        enable_moe_block=True,
        num_experts=7,
        top_k_experts=3,
        moe_intermediate_size=44,
    ),
    "gpt-neox": _causal("gpt_neox", num_attention_heads=3, rotary_pct=0.25),
    "gpt-oss": _causal(
        "gpt_oss",
        **_ALTERNATING,
        head_dim=16,
        num_local_experts=7,
        num_experts_per_tok=3,
        swiglu_limit=1.5,
        rope_parameters=_stretched("yarn", original_max_position_embeddings=512, truncate=False),
    ),
    "granite": _causal("granite", **_GRANITE, mlp_bias=True),
    "granite-moe": _causal(
        "granitemoe", **_GRANITE, num_local_experts=7, num_experts_per_tok=3, tie_word_embeddings=True
    ),
    "mixtral": _causal("mixtral", num_local_experts=5, num_experts_per_tok=2),
    "olmo2": _causal("olmo2"),
    "phi3": _causal(
        "phi3",
        hidden_size=96,
        pad_token_id=None,
        original_max_position_embeddings=SHORT_CONTEXT,
        rope_parameters=_LONG_ROPE,
    ),
    "qwen3-moe": _causal("qwen3_moe", **_EXPERTS, head_dim=20, mlp_only_layers=[1]),
    "qwen3.5-moe": _causal(
        "qwen3_5_moe_text", **_DELTA, **_EXPERTS, shared_expert_intermediate_size=36, attention_bias=True
    ),
    "smollm3": _causal("smollm3", pad_token_id=None, no_rope_layer_interval=2),
    "llama2": lambda: hf.LlamaForCausalLM(
        hf.LlamaConfig(**_TEXT, attention_bias=True, rope_parameters=_stretched("linear"))
    ),
    "llama3": _llama_3,
    "mistral": lambda: hf.MistralForCausalLM(hf.MistralConfig(**_TEXT, head_dim=24, sliding_window=21)),
    "qwen2": _qwen2,
    "qwen3": lambda: hf.Qwen3ForCausalLM(hf.Qwen3Config(**_TEXT, head_dim=20)),
    "qwen3.5": _qwen3_5,
    "qwen3.5-text": lambda: hf.Qwen3_5ForCausalLM(
        hf.Qwen3_5TextConfig(**_TEXT | _DELTA | {"linear_value_head_dim": 64})
    ),
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=70, n_head=5, n_layer=3, n_positions=4096, **_IDS)),
    "smolvlm": _smolvlm,
    "smolvlm2": lambda: _smolvlm(hf.SmolVLMConfig, hf.SmolVLMForConditionalGeneration),
    "qwen2-audio": _qwen2_audio,
    "gemma3-vision": _seeing(
        "gemma3", _GEMMA | {"final_logit_softcapping": None}, vision.SIGLIP, mm_tokens_per_image=16
    ),
    "gemma4-clipped": _seeing(
        "gemma4",
        _GEMMA_4_SHORT | {"hidden_size_per_layer_input": 12, "vocab_size_per_layer_input": vision.VOCAB_SIZE},
        vision.GEMMA_4 | {"use_clipped_linears": True},
    ),
    "gemma4-vision": _seeing(
        "gemma4",
        _GEMMA_4_SHORT | {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"},
        vision.GEMMA_4 | {"standardize": True, "num_key_value_heads": 1},
    ),
    "gemma4-unified": _seeing(
        "gemma4_unified",
        _GEMMA_4_SHORT | {"sliding_window": 150, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
        vision.GEMMA_4_UNIFIED,
    ),
    "qwen3-vl": _seeing("qwen3_vl", _QWEN_VL, vision.QWEN | {"deepstack_visual_indexes": [0, 1]}),
    "qwen3-vl-moe": _seeing(
        "qwen3_vl_moe", _QWEN_VL | _EXPERTS | {"num_experts": 5}, vision.QWEN | {"deepstack_visual_indexes": [1]}
    ),
    "qwen3.5-vision": _seeing("qwen3_5", _QWEN_3_5_VL, vision.QWEN),
}
FAMILIES = list(_MODELS)
# With an even number of layers and heads, as the published ones have.
_EVEN = {"num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2, "tie_word_embeddings": True}
_EVEN |= {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
_MODELS["qwen3.5-even"] = lambda: hf.Qwen3_5ForCausalLM(hf.Qwen3_5TextConfig(**_TEXT | _DELTA | _EVEN))
_MODELS["qwen3.5-moe-vision"] = _seeing(
    "qwen3_5_moe", _QWEN_3_5_VL | _EXPERTS | {"shared_expert_intermediate_size": 36}, vision.QWEN
)
_DTYPES = {"gpt2": torch.float32, "llama2": torch.float16}


def save_family(name, folder):
    """Every tensor is random, and large enough that leaving it out would show."""
    torch.manual_seed(0)
    model = _MODELS[name]()
    for key, tensor in model.state_dict().items():
        if key.endswith("A_log"):
            tensor.data.uniform_(-4, 0)  # or the state would forget at once
        elif tensor.ndim == 0:  # a limit of a matmul's input or output
            tensor.data.uniform_(1, 2).mul_(-1 if key.endswith("min") else 1)
        elif key.endswith("std_bias"):
            tensor.data.uniform_(-5, 5)
        elif tensor.ndim == 1:
            from_one = name.startswith(("gemma2", "gemma3")) or ("qwen3.5" in name and "linear_attn" not in key)
            in_tower = "vision_tower" in key or "visual" in key
            is_scale = key.endswith(("weight", "scale", "scalar")) and (not from_one or in_tower)
            tensor.data.uniform_(-0.5, 0.5).add_(is_scale)
            if name.startswith("gemma4") and "q_norm" in key:
                tensor.data /= 4  # its scores have no other scale
        else:
            is_table = any(word in key for word in ("embed_tokens", "embed_in", "position", "wte", "wpe"))
            inputs = tensor.shape[-1] if "experts" in key else tensor[0].numel()
            tensor.data.normal_(0, 0.15 if is_table else 1.2 / inputs**0.5)
            if "pos_embed" in key or "position_embedding_table" in key:
                tensor.data /= 2 * tensor.std()
    model = model.to(_DTYPES.get(name, torch.bfloat16))
    if name in vision.NAMES:
        return vision.save_with_processor(model, folder)
    if not name.startswith(("smolvlm", "qwen2-audio")):
        return save(model, folder, max_shard_size="150KB")
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(_MEDIA_TOKENS)
    _preprocessor(name).save_pretrained(folder)
    return save(model, folder, tokenizer, _MEDIA_TEMPLATE)


def _preprocessor(name):
    if name == "qwen2-audio":
        return hf.WhisperFeatureExtractor(feature_size=20, chunk_length=3)
    sizes = {"size": {"longest_edge": 3 * TILE_SIDE}, "max_image_size": {"longest_edge": TILE_SIDE}}
    return hf.Idefics3ImageProcessorPil(**sizes, image_mean=[0.4, 0.5, 0.6], image_std=[0.3, 0.2, 0.25])


def load_oracle(folder):
    config = hf.AutoConfig.from_pretrained(folder)
    oracle = getattr(hf, config.architectures[0]).from_pretrained(folder, dtype=torch.float32).eval()
    # The oldest `transformers` that Baton supports ignores these two options otherwise.
    if getattr(config, "attn_logit_softcapping", None):
        oracle.set_attn_implementation("eager")
    if config.model_type == "gpt_oss":
        for layer in oracle.model.layers:
            layer.mlp.experts.limit = config.swiglu_limit
    return oracle


def load_processor(name, folder):
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    if name == "qwen2-audio":
        return hf.Qwen2AudioProcessor(_preprocessor(name), tokenizer, tokenizer.chat_template)
    return hf.Idefics3Processor(_preprocessor(name), tokenizer, TILE_TOKENS, tokenizer.chat_template)
