"""SmolVLM and Idefics3: Llama with a SigLIP encoder for the square tiles of an image."""

from dataclasses import replace
from typing import Any

from baton_common.protocol import encoder_inputs
from model_engine.models import llama
from model_engine.models.interface import ConfigOptions, Model
from model_engine.models.layers import ACTIVATIONS, TransformerBlock, text_config, towers
from model_engine.models.scope import WeightScope
from model_engine.weights.weight import FlattenFiltersTransform


def options(config: Any) -> ConfigOptions:
    text, vision = config.text_config, config.vision_config
    return {
        "text_config.model_type": (text.model_type, ["llama"]),
        "vision_config.hidden_act": (vision.hidden_act, ACTIVATIONS),
        "vision_config.num_channels": (vision.num_channels, [3]),
        **(llama.options(text) if text.model_type == "llama" else {}),
    }


def build(config: Any, root: WeightScope, max_positions: int) -> Model:
    model = llama.build(text_config(config), root, max_positions)
    return replace(model, encoder=VisionEncoder(config, root.as_sensitive() / "model")) if root.layout.leads else model


class VisionEncoder:
    def __init__(self, config: Any, model: WeightScope) -> None:
        vision, tower, backend = config.vision_config, model / "vision_model", model.backend
        hidden, eps = vision.hidden_size, vision.layer_norm_eps
        self._tile, self._patch, self._merged = vision.image_size, vision.patch_size, config.scale_factor
        self._side = vision.image_size // vision.patch_size  # in patches
        self.frame_shape = (self._side // self._merged) ** 2, config.text_config.hidden_size

        filters = tower.weight("embeddings.patch_embedding", hidden, 3, self._patch, self._patch, biases=hidden)
        self._embed = towers.rowwise(backend, backend.linear(filters.viewed(FlattenFiltersTransform())))
        self._positions = towers.learned_positions(tower, "embeddings.position_embedding", self._side**2, hidden)
        blocks = [
            TransformerBlock(
                layer.layer_norm("layer_norm1", hidden, eps),
                towers.attention(vision, layer / "self_attn", key_bias=True),
                layer.layer_norm("layer_norm2", hidden, eps),
                towers.mlp(vision, layer / "mlp", vision.hidden_act),
            )
            for layer in tower.stack("encoder.layers", vision.num_hidden_layers)
        ]
        norm = towers.as_layer(tower.layer_norm("post_layernorm", hidden, eps))
        self._tower = towers.sequential(backend, [*blocks, norm], towers.scratch_for(vision), self._side**2)
        projection = model / "connector.modality_projection"
        self._project = towers.rowwise(backend, projection.linear(hidden * self._merged**2, proj=self.frame_shape[1]))

    def __call__(self, encoder_input: bytes) -> towers.Rows:
        side, patch, merged = self._side, self._patch, self._merged
        tile = encoder_inputs.read_tile(encoder_input).reshape(self._tile, self._tile, 3)
        pixels = tile[: side * patch, : side * patch].reshape(side, patch, side, patch, 3)  # drops a ragged edge
        patches = pixels.transpose(0, 2, 4, 1, 3).reshape(side**2, -1)  # [patches, colours * patch * patch]
        x = self._tower(self._embed(patches) + self._positions())  # [patches, hidden]
        squares = x.reshape(side // merged, merged, side // merged, -1).swapaxes(1, 2)
        return self._project(squares.reshape(self.frame_shape[0], -1))  # a token for each square of patches
