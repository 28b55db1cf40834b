"""Model families. Each file holds one family's mathematics, written against the backend interface."""

from baton_common.checkpoint import Checkpoint
from baton_common.errors import UnsupportedModel
from model_engine.models import gpt2, llama, mistral, qwen2, qwen2_audio, qwen3, qwen3_5, smolvlm
from model_engine.models.interface import ModelFamily

# By the config's `model_type`.
_FAMILIES: dict[str, ModelFamily] = {
    "llama": llama,
    "mistral": mistral,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3_5": qwen3_5,
    "qwen3_5_text": qwen3_5,
    "gpt2": gpt2,
    "idefics3": smolvlm,
    "smolvlm": smolvlm,
    "qwen2_audio": qwen2_audio,
}


def model_family(checkpoint: Checkpoint) -> ModelFamily:
    """The module that runs this checkpoint. Only the config is read, so a refusal costs no download."""
    if checkpoint.gguf_file and (problem := checkpoint.raw_config.get("obstacle")):
        raise UnsupportedModel(f"Cannot use {checkpoint.name}: {problem}.")
    model_type = str(checkpoint.raw_config.get("model_type"))
    if model_type not in _FAMILIES:
        supported = ", ".join(_FAMILIES)
        raise UnsupportedModel(
            f"{checkpoint.name} has the unsupported architecture {model_type!r}; Baton runs {supported}."
        )
    family = _FAMILIES[model_type]
    options = family.options(checkpoint.config).items()
    refused = [f"{name}={value}" for name, (value, implemented) in options if value not in implemented]
    if refused := refused + checkpoint.quantization_marks:
        raise UnsupportedModel(f"{checkpoint.name} uses {' and '.join(refused)}, which Baton does not implement.")
    return family
