"""A small checkpoint of each family, saved by `transformers`. Hardly any size is a multiple of a vector's."""

import torch
import transformers as hf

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


_MODELS = {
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
}
FAMILIES = list(_MODELS)
# With an even number of layers and heads, as the published ones have.
_EVEN = {"num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2, "tie_word_embeddings": True}
_EVEN |= {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
_MODELS["qwen3.5-even"] = lambda: hf.Qwen3_5ForCausalLM(hf.Qwen3_5TextConfig(**_TEXT | _DELTA | _EVEN))
_DTYPES = {"gpt2": torch.float32, "llama2": torch.float16}


def save_family(name, folder):
    """Every tensor is random, and large enough that leaving it out would show."""
    torch.manual_seed(0)
    model = _MODELS[name]()
    for key, tensor in model.named_parameters():
        if key.endswith("A_log"):
            tensor.data.uniform_(-4, 0)  # or the state would forget at once
        elif tensor.ndim == 1:
            is_scale = key.endswith("weight") and not ("qwen3.5" in name and "linear_attn" not in key)
            tensor.data.uniform_(-0.5, 0.5).add_(is_scale)
        else:
            is_table = any(word in key for word in ("embed_tokens", "position", "wte", "wpe"))
            tensor.data.normal_(0, 0.15 if is_table else 1.2 / tensor[0].numel() ** 0.5)
    model = model.to(_DTYPES.get(name, torch.bfloat16))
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
    return getattr(hf, config.architectures[0]).from_pretrained(folder, dtype=torch.float32).eval()


def load_processor(name, folder):
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    if name == "qwen2-audio":
        return hf.Qwen2AudioProcessor(_preprocessor(name), tokenizer, tokenizer.chat_template)
    return hf.Idefics3Processor(_preprocessor(name), tokenizer, TILE_TOKENS, tokenizer.chat_template)
