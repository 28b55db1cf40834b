"""The angles of rotary position embeddings (RoPE), and the scalings that stretch them over a longer context."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from baton_common.checkpoint.context import short_context
from model_engine.backends.interface import RotaryTable
from model_engine.models.interface import ConfigOptions
from model_engine.models.layers.attention import head_size

Frequencies: TypeAlias = NDArray[np.float64]

# `dynamic` departs from `default` only beyond the model's context, which Baton never serves.
_KINDS = "default", "dynamic", "linear", "llama3", "longrope", "proportional", "yarn"
_POSITIONS_AT_ONCE = 4096


def rope_options(rope: dict[str, Any], *, partial: bool = False) -> ConfigOptions:
    """`partial` says whether the family may rotate only a part of each head."""
    options: ConfigOptions = {"rope_type": (rope["rope_type"], _KINDS)}
    return options if partial else options | {"partial_rotary_factor": (rope.get("partial_rotary_factor", 1), [1])}


def rotary_table(config: Any, positions: int, kind: str | None = None) -> RotaryTable:
    """`kind` is the layer type, if each has RoPE parameters of its own.

    With LongRoPE the table has the short context's positions, and then all positions with the long factors.
    """
    rope = config.rope_parameters[kind] if kind else config.rope_parameters
    features = int(head_size(config) * rope.get("partial_rotary_factor", 1))
    spanned = head_size(config) if rope["rope_type"] == "proportional" else features
    frequencies = rope["rope_theta"] ** -(np.arange(0, features - 1, 2) / spanned)
    frequencies /= getattr(config, "rope_divisors", 1)  # how a GGUF file stores RoPE scaling
    factor = rope.get("factor") or 1.0
    if not rope.get("factor") and "original_max_position_embeddings" in rope:
        factor = config.max_position_embeddings / rope["original_max_position_embeddings"]
    if short := short_context(config):
        gain = rope.get("attention_factor") or math.sqrt(1 + math.log(max(factor, 1), short))
        counts = {"short_factor": short, "long_factor": positions if positions > short else 0}
        angles = np.concatenate([waves(frequencies / rope[name], count, gain) for name, count in counts.items()])
    else:
        slowed = _SLOWED[rope["rope_type"]](rope, frequencies)
        gain = _yarn_gain(rope, factor) if rope["rope_type"] == "yarn" else 1.0
        angles = waves(frequencies * (1 - slowed + slowed / factor), positions, gain)
    return RotaryTable(angles, spanned // 2)


def waves(frequencies: Frequencies, positions: int, gain: float = 1.0) -> NDArray[np.float32]:
    """Cosines and sines, `[positions, 2, frequencies]`.

    The angles are rounded to float32, as they are in training. Everything else is worked out in
    float64, so that hosts whose maths libraries differ in the last bit still round to one table.
    """
    table = np.empty((positions, 2, len(frequencies)), np.float32)
    for start in range(0, positions, _POSITIONS_AT_ONCE):
        rows = table[start : start + _POSITIONS_AT_ONCE]
        angles = np.outer(np.arange(start, start + len(rows), dtype=np.float32), frequencies.astype(np.float32))
        rows[:, 0], rows[:, 1] = (gain * wave(angles.astype(np.float64)) for wave in (np.cos, np.sin))
    return table


def yarn_magnitude(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _yarn_gain(rope: dict[str, Any], factor: float) -> float:
    if gain := rope.get("attention_factor"):
        return float(gain)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return yarn_magnitude(factor, rope["mscale"]) / yarn_magnitude(factor, rope["mscale_all_dim"])
    return yarn_magnitude(factor)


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


# For each scaling, the share of each frequency that is slowed by the factor.
_SLOWED: dict[str, Callable[[dict[str, Any], Frequencies], Frequencies | float]] = {
    **dict.fromkeys(["default", "dynamic"], lambda rope, frequencies: 0.0),
    **dict.fromkeys(["linear", "proportional"], lambda rope, frequencies: 1.0),
    "llama3": _llama3,
    "yarn": _yarn,
}
