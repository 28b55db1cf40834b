"""Qwen3-VL: Qwen3 or Qwen3-MoE with a vision tower, multimodal RoPE and DeepStack.

DeepStack adds further outputs of the tower to a picture's tokens, one after each of the first layers. They travel as
side inputs, which are zeros for text.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from model_engine.backends.batch import Batch
from model_engine.backends.interface import Tensor
from model_engine.models import llama, qwen3, qwen3_moe
from model_engine.models.interface import ConfigOptions, Model, StatefulLayer
from model_engine.models.layers import Block, SideInputs, decoder, text_config, towers
from model_engine.models.qwen_vision import QwenVisionEncoder, deepstack_layers, multimodal_rotary
from model_engine.models.scope import WeightScope


def options(config: Any) -> ConfigOptions:
    return llama.options(config.text_config)


def build(config: Any, root: WeightScope, max_positions: int) -> Model:
    def layer(number: int, scope: WeightScope) -> StatefulLayer:
        block = qwen3.block(text, rotary, mlp, number, scope)
        if number >= depth:
            return block
        from_tower = side.reader(range(number * hidden, (number + 1) * hidden))
        return Block(block.state, lambda x, batch: add(from_tower(), block(x, batch)))

    def embed(batch: Batch) -> Tensor:
        assert ends is not None
        x = root.backend.from_numpy(np.zeros((len(batch.token_ids), (1 + depth) * hidden), np.float32))
        x[:, :hidden] = ends.embed(batch)
        return x

    text, add, depth = text_config(config), root.backend.add(), len(deepstack_layers(config))
    hidden, mlp = text.hidden_size, qwen3_moe.mlp if "moe" in config.model_type else llama.dense_mlp
    rotary = multimodal_rotary(text, max_positions, default_sections=(24, 20, 20))
    side = SideInputs(root, hidden, depth * hidden)
    model = decoder(text, root, layer)
    ends = model.ends
    model = replace(
        model, layers=side.around(model.layers), ends=ends and replace(ends, embed=embed), side_width=depth * hidden
    )
    return towers.with_vision(model, config, root, QwenVisionEncoder)
