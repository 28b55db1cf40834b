"""SmolVLM and Idefics3: Llama with a SigLIP encoder for the square tiles of an image."""

from dataclasses import replace
from typing import Any

from model_engine.models import llama
from model_engine.models.interface import ConfigOptions, Model
from model_engine.models.layers import ACTIVATIONS, text_config, towers
from model_engine.models.scope import WeightScope
from model_engine.models.siglip import SiglipTower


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
        vision, self._merged = config.vision_config, config.scale_factor
        self._tower = SiglipTower(vision, model / "vision_model")
        self.frame_shape = (self._tower.side // self._merged) ** 2, config.text_config.hidden_size
        projection, depth = model / "connector.modality_projection", vision.hidden_size * self._merged**2
        self._project = towers.rowwise(model.backend, projection.linear(depth, proj=self.frame_shape[1]))

    def __call__(self, encoder_input: bytes) -> towers.Rows:
        squares = towers.squares(self._tower(encoder_input), self._merged)
        return self._project(squares.reshape(len(squares), -1))  # a token for each square of patches
