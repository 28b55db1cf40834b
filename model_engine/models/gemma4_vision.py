"""Gemma 4's picture encoders, which keep a picture's proportions and make a token of each square of patches.

Most models run a tower over the patches and take each square's mean. The unified ones only project a square's pixels.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from baton_common.protocol import encoder_inputs
from model_engine.backends.batch import Batch
from model_engine.backends.interface import AttentionOptions, Layer, Map, RotaryTable, Tensor
from model_engine.cache.state import LayerCacheSpec
from model_engine.models.layers import towers
from model_engine.models.scope import WeightScope
from model_engine.weights.weight import AffineTransform, ReshapeTransform

_ONES = AffineTransform(0.0, 1.0)  # makes any norm's weight into that of a norm without a scale
_NORMS = "input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"
_LAYER_NORM_EPS = 1e-5


class Gemma4VisionEncoder:
    def __init__(self, config: Any, root: WeightScope) -> None:
        vision, backend, text = config.vision_config, root.backend, config.text_config
        model = root.containing("vision_tower.patch_embedder.input_proj")
        tower, hidden, eps = model / "vision_tower", vision.hidden_size, vision.rms_norm_eps
        self._patch, self._pooled = vision.patch_size, vision.pooling_kernel_size
        self._copies = 2 if text.hidden_size_per_layer_input else 1  # the per-layer embeddings read the second
        self.frame_shape = towers.FRAME_TOKENS, self._copies * text.hidden_size
        longest = encoder_inputs.GEMMA4_MAX_TOKENS * self._pooled  # the most patches along a side

        embedder, count = tower / "patch_embedder", vision.position_embedding_size
        self._embed = towers.rowwise(backend, embedder.linear(3 * self._patch**2, input_proj=hidden))
        tables = embedder.tensor("position_embedding_table", 2, count, hidden)
        self._across, self._down = (
            towers.host_table(backend, tables.at(axis).rows(range(min(count, longest)))) for axis in (0, 1)
        )
        rotary = towers.axial_rotary(vision, vision.head_dim, longest, (towers.WIDTH, towers.HEIGHT))
        scratch = LayerCacheSpec.attention("scratch", vision.num_key_value_heads, vision.head_dim)
        layers = tower.stack("encoder.layers", vision.num_hidden_layers)
        blocks = [_block(vision, layer, rotary, scratch) for layer in layers]
        self._blocks = towers.sequential(backend, blocks, scratch, longest * self._pooled)
        self._bias_and_scale = [
            towers.host_table(
                backend, replace(tower.tensor(name, hidden), is_exact=True).viewed(ReshapeTransform((1, hidden)))
            )
            for name in ("std_bias", "std_scale")
            if vision.standardize
        ]
        project = (model / "embed_vision").linear(hidden, embedding_projection=text.hidden_size)
        self._project = towers.rowwise(backend, layers[0].rms_norm(_NORMS[0], hidden, eps, _ONES), project)

    def __call__(self, encoder_input: bytes) -> towers.Rows:
        patches, rows, columns = _patches(encoder_input, self._patch)
        x = self._embed(2 * patches - 1) + _sum_in_grid(self._down()[:rows], self._across()[:columns])
        grid = self._blocks(x, columns).reshape(rows, columns, -1)
        x = towers.squares(grid, self._pooled).mean(axis=1) * grid.shape[2] ** 0.5  # [tokens, hidden]
        if self._bias_and_scale:
            bias, scale = self._bias_and_scale
            x = (x - bias()) * scale()
        return np.tile(self._project(x), self._copies)


def _block(config: Any, layer: WeightScope, rotary: RotaryTable, scratch: LayerCacheSpec) -> Layer:
    hidden, inner, mlp, add = config.hidden_size, config.intermediate_size, layer / "mlp", layer.backend.add()
    before, after, before_mlp, after_mlp = (layer.rms_norm(name, hidden, config.rms_norm_eps) for name in _NORMS)
    attention = _attention(config, layer / "self_attn", rotary, scratch)
    gate, up = (_linear(config, mlp / name, hidden, inner) for name in ("gate_proj", "up_proj"))
    down = _linear(config, mlp / "down_proj", inner, hidden)
    activate = towers.activation(layer.backend, config.hidden_activation)

    def forward(x: Tensor, batch: Batch) -> Tensor:
        x = add(after(attention(before(x), batch)), x)  # [patches, hidden]
        normed = before_mlp(x)
        return add(after_mlp(down(activate(gate(normed), times=up(normed)))), x)

    return forward


def _attention(config: Any, scope: WeightScope, rotary: RotaryTable, scratch: LayerCacheSpec) -> Layer:
    def normed(module: str, count: int, norm: str, *views: AffineTransform) -> Map:
        project = _linear(config, scope / module, config.hidden_size, count * size)
        normalize = backend.head_norm(scope.weight(norm, size).viewed(*views), config.rms_norm_eps, range(count))
        return lambda x: normalize(project(x))

    backend = scope.backend
    size = config.head_dim
    heads = config.num_attention_heads
    kv_heads = config.num_key_value_heads
    queries, keys = normed("q_proj", heads, "q_norm"), normed("k_proj", kv_heads, "k_norm")
    values = normed("v_proj", kv_heads, "k_norm", _ONES)
    # Each half of a head has its own pairs. Swapping the middle quarters puts all at one distance, as `rope` needs.
    quarters = np.arange((heads + 2 * kv_heads) * size).reshape(-1, 4, size // 4)
    quarters[: heads + kv_heads] = quarters[: heads + kv_heads, [0, 2, 1, 3]]
    join, rope = backend.select(quarters.flatten()), backend.rope(rotary, heads + kv_heads, size)
    attend = backend.attention(scratch, heads, AttentionOptions(scale=1.0, bidirectional=True))
    out = _linear(config, scope / "o_proj", heads * size, config.hidden_size)
    return lambda x, batch: out(attend(rope(join(queries(x), keys(x), values(x)), batch), batch))


def _linear(config: Any, scope: WeightScope, depth: int, width: int) -> Map:
    """The small models were trained with limits on each matmul's input and output."""
    backend, multiply = scope.backend, scope.linear(depth, linear=width)
    if not config.use_clipped_linears:
        return multiply
    clamp_input, clamp_output = (
        backend.clamp(*(scope.tensor(f"{side}_{end}").viewed(ReshapeTransform((1,))) for end in ("min", "max")))
        for side in ("input", "output")
    )
    copy = backend.select(range(depth))
    return lambda x: clamp_output(multiply(clamp_input(copy(x))))


class Gemma4PatchEncoder:
    def __init__(self, config: Any, root: WeightScope) -> None:
        vision, backend, embedder = config.vision_config, root.backend, root.containing("patch_dense")
        self._patch, self.frame_shape = vision.model_patch_size, (towers.FRAME_TOKENS, config.text_config.hidden_size)
        depth, hidden, count = 3 * self._patch**2, vision.mm_embed_dim, vision.mm_posemb_size
        norm = partial(embedder.layer_norm, eps=_LAYER_NORM_EPS)

        dense = embedder.linear(depth, patch_dense=hidden, biased=True)
        self._embed = towers.rowwise(backend, norm("patch_ln1", depth), dense, norm("patch_ln2", hidden))
        table = embedder.tensor("pos_embedding", count, 2, hidden).viewed(ReshapeTransform((2 * count, hidden)))
        self._positions = towers.host_table(backend, table)  # for each position: across, and then down
        owner = embedder / "multimodal_embedder"  # as `transformers` holds it, but not as it is published
        if not owner.has("embedding_projection"):
            owner = root.containing("embed_vision.embedding_projection") / "embed_vision"
        unscaled = embedder.rms_norm("pos_norm", hidden, vision.rms_norm_eps, _ONES)
        project = owner.linear(hidden, embedding_projection=self.frame_shape[1])
        self._project = towers.rowwise(backend, norm("pos_norm", hidden), unscaled, project)

    def __call__(self, encoder_input: bytes) -> towers.Rows:
        (patches, rows, columns), table = _patches(encoder_input, self._patch), self._positions()
        return self._project(self._embed(patches) + _sum_in_grid(table[1::2][:rows], table[::2][:columns]))


def _patches(encoder_input: bytes, side: int) -> tuple[towers.Rows, int, int]:
    """Returns `[rows * columns, side * side * colours]`, and the numbers of rows and columns."""
    (picture,) = encoder_inputs.read_frames(encoder_input)
    return towers.squares(picture, side).reshape(-1, 3 * side**2), len(picture) // side, picture.shape[1] // side


def _sum_in_grid(down: towers.Rows, across: towers.Rows) -> towers.Rows:
    """For each patch, the embedding of its row plus that of its column."""
    return (down[:, None] + across).reshape(-1, down.shape[1])
