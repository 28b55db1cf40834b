"""Phi-3 and Phi-4: Mistral with LongRoPE, perhaps on a part of each head. The shared layers read its fused matrices."""

from typing import Any

from model_engine.models import llama, mistral
from model_engine.models.interface import ConfigOptions

build = mistral.build


def options(config: Any) -> ConfigOptions:
    return llama.options(config, partial_rope=True)
