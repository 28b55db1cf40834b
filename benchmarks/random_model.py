"""Writes random weights of Llama-3.1-8B's shape, made on the GPU: `python -m benchmarks.random_model FOLDER`."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

LAYERS, HIDDEN, INNER, KV_WIDTH, VOCAB_SIZE = 32, 4096, 14336, 1024, 128256
LAYER_MATRICES = {
    **{f"self_attn.{name}_proj": (HIDDEN, HIDDEN) for name in "qo"},
    **{f"self_attn.{name}_proj": (KV_WIDTH, HIDDEN) for name in "kv"},
    **{f"mlp.{name}_proj": (INNER, HIDDEN) for name in ("gate", "up")},
    "mlp.down_proj": (HIDDEN, INNER),
}
_ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": LAYERS,
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": VOCAB_SIZE,
    "max_position_embeddings": 131072,
    "rope_parameters": _ROPE | {"original_max_position_embeddings": 8192},
    "eos_token_id": VOCAB_SIZE - 1,
}


def save_random_model(folder: Path) -> Path:
    """Leaves a model that is already there. The config is written last, so a folder that has one is whole."""
    if (folder / "config.json").exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    norms = dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (HIDDEN,))
    shards: list[dict[str, Any]] = [
        {"model.embed_tokens": (VOCAB_SIZE, HIDDEN), "model.norm": (HIDDEN,)},
        {"lm_head": (VOCAB_SIZE, HIDDEN)},
        *(
            {f"model.layers.{n}.{name}": shape for name, shape in (LAYER_MATRICES | norms).items()}
            for n in range(LAYERS)
        ),
    ]

    def save_shard(number: int) -> dict[str, str]:
        generator, tensors = torch.Generator("cuda").manual_seed(number), {}
        for name, shape in shards[number].items():
            tensor = torch.empty(shape, dtype=torch.bfloat16, device="cuda")
            tensors[f"{name}.weight"] = tensor.normal_(float(len(shape) == 1), 0.02, generator=generator)
        save_file(tensors, folder / (file := f"model-{number:05}.safetensors"), {"format": "pt"})
        return dict.fromkeys(tensors, file)

    with ThreadPoolExecutor(8) as threads:
        files = {name: file for shard in threads.map(save_shard, range(len(shards))) for name, file in shard.items()}
    torch.cuda.empty_cache()
    _save_tokenizer(folder)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    (folder / "config.json").write_text(json.dumps(_CONFIG))
    return folder


def _save_tokenizer(folder: Path) -> None:
    """After the bytes, each token is a number with a space before it."""
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(f"Ġ{n}" for n in range(256, VOCAB_SIZE - 1)), "</s>"]
    tokenizer = Tokenizer(models.BPE({token: token_id for token_id, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}')


if __name__ == "__main__":
    save_random_model(Path(sys.argv[1]))
