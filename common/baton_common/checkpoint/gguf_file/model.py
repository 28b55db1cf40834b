"""A GGUF file's model as `transformers` would have it: a config, and an index of tensors under that library's names.

A key or a tensor that the model would not use might change its answers, so it is an obstacle.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any, TypeAlias

from gguf import ReaderTensor

from baton_common.checkpoint.gguf_file import configs, layouts
from baton_common.checkpoint.gguf_file.configs import Config, Tensors
from baton_common.checkpoint.gguf_file.index import index_entries
from baton_common.checkpoint.gguf_file.keys import ModelKeys
from baton_common.checkpoint.gguf_file.layouts import LayerFacts, Layout
from baton_common.errors import UnsupportedModel

LayerLayout: TypeAlias = Callable[[LayerFacts], Layout]

# By `general.architecture`. Without images, the RoPE of Qwen3-VL is that of Qwen3.
_ARCHITECTURES: dict[str, tuple[Callable[[ModelKeys, Tensors], Config], LayerLayout]] = {
    "deepseek2": (configs.deepseek_v3, layouts.deepseek_v3),
    "gemma2": (configs.gemma2, layouts.gemma),
    "gemma3": (configs.gemma3, layouts.gemma),
    "gemma4": (configs.gemma4, layouts.gemma4),
    "gpt-oss": (configs.gpt_oss, layouts.gpt_oss),
    "gpt2": (configs.gpt2, layouts.gpt2),
    "gptneox": (configs.gpt_neox, layouts.gpt_neox),
    **dict.fromkeys(["granite", "granitemoe"], (configs.granite, layouts.llama)),
    "llama": (configs.llama, layouts.llama),
    "olmo2": (configs.olmo2, layouts.olmo2),
    "phi3": (configs.phi3, layouts.phi3),
    "qwen2": (configs.qwen2, layouts.qwen2),
    **dict.fromkeys(["qwen3", "qwen3vl"], (configs.qwen3, layouts.qwen3)),
    **dict.fromkeys(["qwen3moe", "qwen3vlmoe"], (configs.qwen3_moe, layouts.qwen3)),
    **dict.fromkeys(["qwen35", "qwen35moe"], (configs.qwen3_5, layouts.qwen3_5)),
    "smollm3": (configs.smollm3, layouts.llama),
}
_SUPPRESSED_TOKENS = "tokenizer.ggml.suppress_tokens"


def describe_model(metadata: dict[str, Any], parts: list[list[ReaderTensor]]) -> dict[str, Any]:
    """For a model that Baton's engine does not run, the config holds only the reason and what a master must know."""
    try:
        return _describe(metadata, parts)
    except UnsupportedModel as obstacle:
        architecture = metadata["general.architecture"]
        vocab_size, context = len(metadata["tokenizer.ggml.tokens"]), metadata[f"{architecture}.context_length"]
        sizes = {"vocab_size": vocab_size, "max_position_embeddings": context}
        return {"config": {"architecture": architecture, "obstacle": str(obstacle), **sizes}}


def _describe(metadata: dict[str, Any], parts: list[list[ReaderTensor]]) -> dict[str, Any]:
    if (architecture := metadata["general.architecture"]) not in _ARCHITECTURES:
        raise UnsupportedModel(f"its architecture is {architecture}, which Baton does not read from GGUF files")
    if metadata.get(_SUPPRESSED_TOKENS):
        raise UnsupportedModel(f"Baton does not implement its key {_SUPPRESSED_TOKENS}")
    (config_of, layer_layout), keys = _ARCHITECTURES[architecture], ModelKeys(metadata)
    tensors = {tensor.name: tensor for part in parts for tensor in part}
    config = config_of(keys, tensors)
    keys.refuse_unread()
    layout = _layout(config, layer_layout, tensors, keys.get("block_count"))
    if unknown := next((name for name in tensors if name not in layout), None):
        raise UnsupportedModel(f"Baton does not implement its tensor {unknown}")
    if missing := next((name for name, targets in layout.items() if targets and name not in tensors), None):
        raise UnsupportedModel(f"it has no tensor {missing}")
    index: dict[str, Any] = {}
    for number, part in enumerate(parts):
        for tensor in part:
            index.update(index_entries(tensor, number, layout[tensor.name]))
    return {"config": config, "tensors": index}


def _layout(config: Config, layer_layout: LayerLayout, names: Collection[str], blocks: int) -> Layout:
    """The blocks after the model's layers only draft tokens, and are not loaded."""
    (layout, layers), stored = layouts.outside_layers(config), defaultdict[int, set[str]](set)
    for name in names:
        if found := re.fullmatch(r"blk\.(\d+)\.(.*)", name):
            stored[int(found[1])].add(found[2])
    if blocks > len(stored):  # before the loop, since a damaged count may be huge
        raise UnsupportedModel(f"it has {len(stored)} layers, and its block_count is {blocks}")
    for number in range(blocks):
        own: Layout = {name: [] for name in stored[number]}
        if number < config["num_hidden_layers"]:
            own = layer_layout(LayerFacts(config, number, stored[number]))
        for name, targets in own.items():
            layout[f"blk.{number}.{name}"] = [each._replace(name=f"{layers}.{number}.{each.name}") for each in targets]
    return layout
