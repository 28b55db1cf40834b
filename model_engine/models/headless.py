"""A decoder as an embedding model, such as Qwen3-Embedding: it ends at its last norm, and needs no LM head."""

from copy import copy
from dataclasses import dataclass, replace
from typing import Any

from model_engine.models.interface import ConfigOptions, Model, ModelFamily
from model_engine.models.layers import Block, decoder_scope
from model_engine.models.scope import WeightScope


@dataclass(frozen=True)
class HeadlessDecoder:
    family: ModelFamily  # one that ends in Llama's RMS norm

    def options(self, config: Any) -> ConfigOptions:
        return self.family.options(config) | {
            "is_causal": (getattr(config, "is_causal", True), [True]),
            "use_bidirectional_attention": (getattr(config, "use_bidirectional_attention", False), [False, None]),
        }

    def build(self, config: Any, root: WeightScope, max_positions: int) -> Model:
        tied = copy(config)
        tied.tie_word_embeddings = True  # the head is never run, and so it takes no memory either
        root = replace(root, names={name: shape for name, shape in root.names.items() if "lm_head" not in name})
        model = self.family.build(tied, root, max_positions)
        norm = decoder_scope(config, root).rms_norm("norm", config.hidden_size, config.rms_norm_eps)
        return replace(model, layers=[*model.layers, Block([], lambda x, _: norm(x))], unused_prefixes=("lm_head.",))
