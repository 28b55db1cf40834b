"""SigLIP's vision tower: a transformer over the patches of a square tile, with a learned position for each."""

from typing import Any

from baton_common.protocol import encoder_inputs
from model_engine.models.layers import TransformerBlock, towers
from model_engine.models.scope import WeightScope
from model_engine.weights.weight import FlattenFiltersTransform


class SiglipTower:
    def __init__(self, config: Any, tower: WeightScope) -> None:
        backend, hidden, eps = tower.backend, config.hidden_size, config.layer_norm_eps
        self._tile, self._patch = config.image_size, config.patch_size
        self.side: int = config.image_size // config.patch_size  # in patches

        filters = tower.weight("embeddings.patch_embedding", hidden, 3, self._patch, self._patch, biases=hidden)
        self._embed = towers.rowwise(backend, backend.linear(filters.viewed(FlattenFiltersTransform())))
        self._positions = towers.learned_positions(tower, "embeddings.position_embedding", self.side**2, hidden)
        blocks = [
            TransformerBlock(
                layer.layer_norm("layer_norm1", hidden, eps),
                towers.attention(config, layer / "self_attn", key_bias=True),
                layer.layer_norm("layer_norm2", hidden, eps),
                towers.mlp(config, layer / "mlp", config.hidden_act),
            )
            for layer in tower.stack("encoder.layers", config.num_hidden_layers)
        ]
        norm = towers.as_layer(tower.layer_norm("post_layernorm", hidden, eps))
        self._blocks = towers.sequential(backend, [*blocks, norm], towers.scratch_for(config), self.side**2)

    def __call__(self, encoder_input: bytes) -> towers.Rows:
        """Returns `[side, side, hidden]`."""
        side, patch = self.side, self._patch
        tile = encoder_inputs.read_tile(encoder_input).reshape(self._tile, self._tile, 3)
        pixels = towers.squares(tile[: side * patch, : side * patch], patch)  # drops a ragged edge
        patches = pixels.swapaxes(1, 2).reshape(side**2, -1)  # [patches, colours * patch * patch]
        return self._blocks(self._embed(patches) + self._positions()).reshape(side, side, -1)
