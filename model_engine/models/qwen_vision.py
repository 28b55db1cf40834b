"""The vision tower of Qwen3-VL and Qwen3.5, and the multimodal RoPE by which their decoders place its tokens.

The tower takes a picture of any size, or a few frames of a video at once, and merges each square of patches into a
token. With DeepStack, some of its middle layers give tokens too, which follow the last layer's in each row.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from baton_common.protocol import encoder_inputs
from model_engine.backends.batch import Batch
from model_engine.backends.interface import ActivationKind, AttentionOptions, RotaryTable, Tensor
from model_engine.models.layers import TransformerBlock, plain_mlp, towers
from model_engine.models.layers.attention import Attention
from model_engine.models.layers.rotary import rotary_table
from model_engine.models.scope import WeightScope
from model_engine.weights.weight import FlattenFiltersTransform

_EPS = 1e-6


def multimodal_rotary(config: Any, positions: int, default_sections: tuple[int, int, int]) -> RotaryTable:
    """Pairs turn with time, height and width by turns, until an axis has its section's count. Time takes the rest."""
    table, sections = rotary_table(config, positions), config.rope_parameters.get("mrope_section", default_sections)
    turns, axes = np.divmod(np.arange(table.angles.shape[2]), 3)
    return replace(table, axes=np.where(turns < np.array(sections)[axes], axes, 0))


def deepstack_layers(config: Any) -> list[int]:
    """The tower's layers that feed the decoder's first ones. Qwen3.5 has none, whatever its config says."""
    return list(config.vision_config.deepstack_visual_indexes) if config.model_type.startswith("qwen3_vl") else []


class QwenVisionEncoder:
    def __init__(self, config: Any, root: WeightScope) -> None:
        vision, backend, tower = config.vision_config, root.backend, root.containing("visual.pos_embed") / "visual"
        hidden, self._tapped = vision.hidden_size, deepstack_layers(config)
        self._patch = vision.patch_size
        self._frames = vision.temporal_patch_size
        self._merged = vision.spatial_merge_size
        outputs = 1 + len(self._tapped)
        self.frame_shape = towers.FRAME_TOKENS, outputs * config.text_config.hidden_size
        longest = encoder_inputs.QWEN_MAX_TOKENS * self._merged  # the most patches along a side

        filters = tower.weight("patch_embed.proj", hidden, 3, self._frames, self._patch, self._patch, biases=hidden)
        self._embed = towers.rowwise(backend, backend.linear(filters.viewed(FlattenFiltersTransform())))
        self._positions = towers.learned_positions(tower, "pos_embed", vision.num_position_embeddings, hidden)
        rotary = towers.axial_rotary(vision, hidden // vision.num_heads, longest, (towers.HEIGHT, towers.WIDTH))
        self._blocks = [_block(vision, layer, rotary) for layer in tower.stack("blocks", vision.depth)]
        self._norm = tower.layer_norm("merger.norm", hidden, _EPS)
        self._copy, self._join = backend.select(range(hidden)), backend.select(range(outputs * hidden))
        self._tower = towers.sequential(backend, [self._forward], towers.scratch_for(vision), longest * self._merged)
        deep = tower.stack("deepstack_merger_list", len(self._tapped))
        self._mergers = [
            _merger(config, tower / "merger", normed=False),
            *(_merger(config, each, normed=True) for each in deep),
        ]

    def __call__(self, encoder_input: bytes) -> towers.Rows:
        frames, patch = encoder_inputs.read_frames(encoder_input), self._patch
        _, height, width, _ = frames.shape
        rows, columns = height // patch, width // patch
        frames = np.broadcast_to(frames, (self._frames, height, width, 3))  # a picture is a video that stands still
        pixels = frames.reshape(-1, rows, patch, columns, patch, 3).transpose(1, 3, 5, 0, 2, 4)
        x = self._embed(pixels.reshape(rows * columns, -1))  # from [patches, colours * frames * patch * patch]
        side = math.isqrt(len(self._positions()))
        positions = _stretched(_stretched(self._positions().reshape(side, side, -1), rows).swapaxes(0, 1), columns)
        grid = self._tower(x + positions.swapaxes(0, 1).reshape(x.shape), columns).reshape(rows, columns, -1)
        parts = np.split(towers.squares(grid, self._merged), len(self._mergers), axis=2)  # [tokens, patches, hidden]
        return np.hstack([merge(part.reshape(len(part), -1)) for merge, part in zip(self._mergers, parts, strict=True)])

    def _forward(self, x: Tensor, batch: Batch) -> Tensor:
        tapped = {}
        for number, block in enumerate(self._blocks):
            x = block(x, batch)  # [patches, hidden]
            if number in self._tapped:
                tapped[number] = self._copy(x)
        return self._join(self._norm(x), *(tapped[number] for number in self._tapped))


def _block(config: Any, layer: WeightScope, rotary: RotaryTable) -> TransformerBlock:
    backend, hidden, inner, heads = layer.backend, config.hidden_size, config.intermediate_size, config.num_heads
    attention = Attention(
        [],
        (layer / "attn").linear(hidden, qkv=3 * hidden, biased=True),
        backend.attention(towers.scratch_for(config), heads, AttentionOptions(bidirectional=True)),
        (layer / "attn").linear(hidden, proj=hidden, biased=True),
        rope=backend.rope(rotary, 2 * heads, hidden // heads),
    )
    mlp = plain_mlp(
        (layer / "mlp").linear(hidden, linear_fc1=inner, biased=True),
        towers.activation(backend, config.hidden_act),
        (layer / "mlp").linear(inner, linear_fc2=hidden, biased=True),
    )
    return TransformerBlock(
        layer.layer_norm("norm1", hidden, _EPS), attention, layer.layer_norm("norm2", hidden, _EPS), mlp
    )


def _merger(config: Any, scope: WeightScope, *, normed: bool) -> towers.RowsMap:
    """An MLP over a square's patches. DeepStack norms them together; the last layer's come normed one by one."""
    width = config.vision_config.hidden_size * config.vision_config.spatial_merge_size**2
    return towers.rowwise(
        scope.backend,
        *([scope.layer_norm("norm", width, _EPS)] if normed else []),
        scope.linear(width, linear_fc1=width, biased=True),
        scope.backend.activation(ActivationKind.GELU),
        scope.linear(width, linear_fc2=config.text_config.hidden_size, biased=True),
    )


def _stretched(table: towers.Rows, length: int) -> towers.Rows:
    """Interpolates the first of three axes linearly, with both ends kept in place."""
    places = np.linspace(0, len(table) - 1, length)
    below, above = np.floor(places).astype(np.int64), np.ceil(places).astype(np.int64)
    share = (places - below).astype(np.float32)[:, None, None]
    stretched: towers.Rows = table[below] * (1 - share) + table[above] * share
    return stretched
