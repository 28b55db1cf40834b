"""Gemma 3's picture encoder: SigLIP, and a token for the mean of each square of patches."""

import math
from typing import Any

from model_engine.models.layers import towers
from model_engine.models.scope import WeightScope
from model_engine.models.siglip import SiglipTower
from model_engine.weights.weight import ADD_ONE, TransposeTransform


class Gemma3VisionEncoder:
    def __init__(self, config: Any, root: WeightScope) -> None:
        vision, backend, projector = config.vision_config, root.backend, root.containing("mm_soft_emb_norm")
        self.frame_shape = config.mm_tokens_per_image, config.text_config.hidden_size
        self._tower = SiglipTower(vision, root.containing("embeddings.patch_embedding"))
        self._pooled = self._tower.side // math.isqrt(config.mm_tokens_per_image)
        norm = projector.rms_norm("mm_soft_emb_norm", vision.hidden_size, vision.layer_norm_eps, ADD_ONE)
        matrix = projector.tensor("mm_input_projection_weight", vision.hidden_size, self.frame_shape[1])
        self._project = towers.rowwise(backend, norm, backend.linear(matrix.viewed(TransposeTransform())))

    def __call__(self, encoder_input: bytes) -> towers.Rows:
        return self._project(towers.squares(self._tower(encoder_input), self._pooled).mean(axis=1))
