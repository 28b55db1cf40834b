"""The angles of rotary position embeddings (RoPE), and the scalings that stretch them over a longer context."""

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from model_engine.models.interface import ConfigOptions

Frequencies: TypeAlias = NDArray[np.float64]


def rope_options(config: Any, *, partial: bool = False) -> ConfigOptions:
    """`dynamic` and `longrope` are refused: they depend on a sequence's length, and would change cached keys."""
    rope = config.rope_parameters
    options: ConfigOptions = {"rope_type": (rope["rope_type"], ["default", "linear", "llama3", "yarn"])}
    options |= {name: (rope.get(name), [None]) for name in ("mscale", "mscale_all_dim")}
    return options if partial else options | {"partial_rotary_factor": (rope.get("partial_rotary_factor", 1), [1])}


def rotary_table(config: Any, head_dim: int, positions: int) -> NDArray[np.float32]:
    """Cosines and sines, `[positions, 2, rotated features / 2]`.

    The angles are rounded to float32, as they are in training. Everything else is worked out in
    float64, so that hosts whose maths libraries differ in the last bit still round to one table.
    """
    rope, gain = config.rope_parameters, 1.0
    features = int(head_dim * rope.get("partial_rotary_factor", 1))
    frequencies = rope["rope_theta"] ** -(np.arange(0, features, 2) / features)
    frequencies /= getattr(config, "rope_divisors", 1)  # how a GGUF file stores RoPE scaling
    if (kind := rope["rope_type"]) != "default":
        factor = rope["factor"] or config.max_position_embeddings / rope["original_max_position_embeddings"]
        slowed = 1.0 if kind == "linear" else (_llama3 if kind == "llama3" else _yarn)(rope, frequencies)
        frequencies *= 1 - slowed + slowed / factor
        if kind == "yarn":
            gain = rope.get("attention_factor") or 1 + 0.1 * math.log(max(factor, 1))
    angles = np.outer(np.arange(positions, dtype=np.float32), frequencies.astype(np.float32)).astype(np.float64)
    return np.stack([(gain * wave(angles)).astype(np.float32) for wave in (np.cos, np.sin)], axis=1)


def _llama3(rope: dict[str, Any], frequencies: Frequencies) -> Frequencies:
    """How far to slow each frequency: fully if it turns seldom in the original context, and not at all if often."""
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    return np.asarray(np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [1, 0]))


def _yarn(rope: dict[str, Any], frequencies: Frequencies) -> Frequencies:
    """Like `_llama3`, with a ramp that is linear in the feature's index (YaRN; Peng et al., 2023)."""
    count, context = len(frequencies), rope["original_max_position_embeddings"]
    fast, slow = (
        count * math.log(context / (2 * math.pi * turns), rope["rope_theta"])
        for turns in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
    )
    if rope.get("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, 2 * count - 1)
    return np.clip((np.arange(count) - fast) / (slow - fast or 0.001), 0, 1)
