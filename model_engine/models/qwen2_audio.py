"""Qwen2-Audio: Qwen2 with a Whisper encoder for audio.

The encoder was trained on audio that was padded to one length, with the padding masked. Here no padding is computed.
"""

from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from baton_common.protocol import encoder_inputs
from model_engine.backends.interface import ActivationKind
from model_engine.models import qwen2
from model_engine.models.interface import ConfigOptions, Model
from model_engine.models.layers import ACTIVATIONS, TransformerBlock, towers
from model_engine.models.scope import WeightScope
from model_engine.weights.weight import FlattenFiltersTransform

_EPS = 1e-5
_TOKENS_PER_SECOND = 25


def options(config: Any) -> ConfigOptions:
    text = config.text_config
    return {
        "text_config.model_type": (text.model_type, ["qwen2"]),
        "audio_config.activation_function": (config.audio_config.activation_function, ACTIVATIONS),
        **(qwen2.options(text) if text.model_type == "qwen2" else {}),
    }


def build(config: Any, root: WeightScope, max_positions: int) -> Model:
    text = copy(config.text_config)
    text.tie_word_embeddings |= getattr(config, "tie_word_embeddings", False)
    model = qwen2.build(text, root, max_positions)
    return replace(model, encoder=AudioEncoder(config, root)) if root.layout.leads else model


class AudioEncoder:
    def __init__(self, config: Any, root: WeightScope) -> None:
        def convolution(module: str, depth: int) -> towers.RowsMap:
            filters = tower.weight(module, hidden, depth, 3, biases=hidden).viewed(FlattenFiltersTransform())
            return towers.rowwise(backend, backend.linear(filters), backend.activation(ActivationKind.GELU))

        model = root.containing("audio_tower.conv1").as_sensitive()
        audio, tower, backend = config.audio_config, model / "audio_tower", model.backend
        hidden, self._mel_bins = audio.d_model, audio.num_mel_bins
        self.frame_shape = _TOKENS_PER_SECOND, config.text_config.hidden_size

        self._conv1, self._conv2 = convolution("conv1", self._mel_bins), convolution("conv2", hidden)
        self._positions = towers.learned_positions(tower, "embed_positions", audio.max_source_positions, hidden)
        blocks = [
            TransformerBlock(
                layer.layer_norm("self_attn_layer_norm", hidden, _EPS),
                towers.attention(audio, layer / "self_attn", key_bias=False),
                layer.layer_norm("final_layer_norm", hidden, _EPS),
                towers.mlp(audio, layer, audio.activation_function),
            )
            for layer in tower.stack("layers", audio.encoder_layers)
        ]
        self._tower = towers.sequential(backend, blocks, towers.scratch_for(audio), audio.max_source_positions)
        project = (model / "multi_modal_projector").linear(hidden, linear=self.frame_shape[1], biased=True)
        self._project = towers.rowwise(backend, tower.layer_norm("layer_norm", hidden, _EPS), project)

    def __call__(self, encoder_input: bytes) -> towers.Rows:
        spectra, length = encoder_inputs.read_spectrogram(encoder_input, self._mel_bins)  # [time, mel bins]
        rows = (length + 1) // 2
        x = self._conv2(_with_neighbours(self._conv1(_with_neighbours(spectra)))[::2][:rows])  # [rows, hidden]
        x = self._tower(x + self._positions()[:rows])
        return self._project((x[:-1:2] + x[1::2]) / 2)  # [rows // 2, text hidden]


def _with_neighbours(rows: towers.Rows) -> towers.Rows:
    """Gives each row the features of the rows before and after it, so that a matmul computes a convolution."""
    return sliding_window_view(np.pad(rows, ((1, 1), (0, 0))), 3, axis=0).reshape(len(rows), -1)
