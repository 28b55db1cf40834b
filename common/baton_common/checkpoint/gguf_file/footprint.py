"""The memory that each layer of a GGUF file's model takes, whatever its architecture."""

import re
from collections import Counter
from typing import Any

from gguf import ReaderTensor

_KV_BYTES, _STATE_BYTES = 2, 4  # of one number


def describe_footprint(metadata: dict[str, Any], tensors: list[ReaderTensor]) -> dict[str, Any]:
    """A layer with a sliding window is counted in full."""
    sizes = {tensor.name: int(tensor.n_bytes) for tensor in tensors}
    blocks, recurrent, attending = Counter[int](), set[int](), set[int]()
    for name, size in sizes.items():
        if found := re.match(r"blk\.(\d+)\.(.*)", name):
            blocks[int(found[1])] += size
            recurrent |= {int(found[1])} if found[2].startswith("ssm_") else set()
            attending |= {int(found[1])} if found[2].startswith("attn_output") else set()

    def size_of(key: str, layer: int, default: int = 0) -> int:
        value = metadata.get(f"{metadata['general.architecture']}.{key}", default)
        return int(value[layer] if isinstance(value, list) else value)

    def token_bytes(layer: int) -> int:
        heads = size_of("attention.head_count", layer)
        width = size_of("embedding_length", layer) // (heads or 1)
        both = size_of("attention.key_length", layer, width) + size_of("attention.value_length", layer, width)
        return _KV_BYTES * size_of("attention.head_count_kv", layer, heads) * both

    def state_bytes(layer: int) -> int:
        keys = "inner_size", "state_size", "group_count", "conv_kernel"
        inner, state, groups, taps = (size_of(f"ssm.{key}", layer) for key in keys)
        return _STATE_BYTES * (state * inner + max(0, taps - 1) * (inner + 2 * groups * state))

    layers = sorted(blocks)
    return {
        "weight_bytes": [blocks[layer] for layer in layers],
        "token_bytes": [token_bytes(layer) if layer in attending else 0 for layer in layers],
        "state_bytes": [state_bytes(layer) if layer in recurrent else 0 for layer in layers],
        "output_bytes": sizes.get("output.weight") or sizes.get("token_embd.weight", 0),  # tied weights are copied
        "vocab_size": len(metadata["tokenizer.ggml.tokens"]),
    }
